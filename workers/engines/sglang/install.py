"""How `install-engine` builds SGLang's environment from the official wheel."""

from tidegate.workers.engines.base import InstallStep

SGLANG = "sglang==1.0.1"

# The wheel asks for many GB of CUDA libraries. Text models on a CPU need only these.
_CPU_IMPORTS = """
    aiohttp==3.14.* apache-tvm-ffi==0.1.11 blake3==1.0.* dill==0.4.* einops==0.8.* fastapi==0.168.* gguf==0.19.*
    ipython==9.* jsonschema==4.* loguru==0.8.* meteorjson==3.13.* msgspec==0.23.* numpy==2.* nvidia-ml-py==13.*
    openai==2.8.0 openai-harmony==0.0.4 partial-json-parser pillow<13 prometheus-client psutil pybase64==1.*
    pydantic==2.14.* python-dateutil<3 python-multipart pyzmq==27.* requests==2.* scipy==1.* sentencepiece==0.2.*
    setproctitle soundfile==0.13.1 tiktoken transformers==5.19.0 triton==3.* uvicorn==0.58.* uvloop==0.24.* xxhash==4.*
"""

STEPS = {
    "cuda": (InstallStep("SGLang with PyTorch and its CUDA kernels (several GB)", (SGLANG,)),),
    "cpu": (
        InstallStep("PyTorch and the libraries that SGLang imports", ("torch==2.13.0", *_CPU_IMPORTS.split())),
        InstallStep(
            "SGLang", ("--no-deps", SGLANG, "torchvision==0.28.0", "compressed-tensors==0.18.0", "xgrammar==0.2.9")
        ),
    ),
}
