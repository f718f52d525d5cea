"""Stock SGLang passes its start-up and dies on one long prompt, which it serves under Tidegate.

Two things provoke it: another process holds all but 10 GiB of the card, and the attention backend is `torch_native`,
whose buffers grow with the prefix. The stock engine sizes its KV cache with its own defaults.
"""

from benchmarks.harness import GIB, new_folder, publish, smaller_gpu, survives_the_worst
from benchmarks.stock import Stock
from tests.support.gpu import gpu_config
from tests.support.serve import Served, prompt_of

FREE_BYTES = 10 * GIB
CONTEXT_TOKENS = 131072


def main() -> None:
    config = gpu_config("sglang", "--attention-backend=torch_native", max_context_tokens=CONTEXT_TOKENS)
    with smaller_gpu(config["python"], FREE_BYTES):
        with Stock(new_folder("stock"), config) as stock:
            assert stock.boots(), "\n".join(stock.process.output()[-30:])
            stock.complete(prompt_of(4096, "short"))
            theirs = {
                "kv_tokens": stock.request("/server_info")["max_total_num_tokens"],
                "served": survives_the_worst(stock, CONTEXT_TOKENS),
                "error": stock.out_of_memory(),
            }
        with Served(new_folder("tidegate"), config | {"memory": {"floor": "256MiB"}}) as served:
            budget = served.ready().json("budget")
            print(served.cli("budget").stdout)
            ours = {
                "kv_tokens": budget["kv_tokens"],
                "probe_s": budget["probe"]["seconds"],
                "served": survives_the_worst(served, CONTEXT_TOKENS),
            }
    publish("long-prompt", {"stock": theirs, "tidegate": ours})


if __name__ == "__main__":
    main()
