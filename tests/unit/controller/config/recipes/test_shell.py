"""Scripts are read as Bash runs them."""

import contextlib
import signal
import subprocess
import time

import pytest

from tidegate.controller.config.recipes.findings import Findings
from tidegate.controller.errors import Refusal

# Bash runs each with a `vllm` that prints its words.
SCRIPTS = {
    "defaults": r"""A=${A:-1}; : "${B:=two words}"; C=; vllm serve m --x $A "$B" ${C:-c} "${C-no}x" ${A:+--y "$B"}""",
    "neighbours": r"""A=a B=b; vllm serve m --x $A/x-$B/y ${A}_$B "$A $B" $A.$B a\ b \"q\" "\$A \a" '\$' $'a\tb'""",
    "joined lines": "vllm serve m --x a\\\nb \\\n  `# why` \\\n  --y \"c\\\nd\" 'e\\\nf' # the end",
    "json": r"""N=3; J="{\"n\": $N}"; K=${K:-'{"a":{"b":1}}'}; vllm serve m --j "$J" --xk $K --l '{"n":'"$N"'}'""",
    "json as a default": r"""vllm serve m --x "${J:-{\"a\":1\}}" --y "${K:-"{\"b\": 2}"}" """,
    "arrays": """A=(--a 1 # one
        --b "two words"); E=(); A+=(--xc); i=0; A[i+1]=9
        vllm serve m "${A[@]}" "${E[@]}" ${E[@]+"${E[@]}"} ${#A[@]} "${A[-2]}" "x${A[i]}" "${A[*]:1:1}" """,
    "a table": 'declare -A P=([big]=8 [small]=2); S=big; vllm serve m --x ${P[$S]} "${P[small]}"',
    "split flags": 'F="--a 1  --b"; F+=" --xc"; F="$F --xd 2"; vllm serve m $F',
    "edits": "M=Org/Name-7B.gguf; vllm serve m --x ${M##*/} ${M%.*} ${M#*/} ${M%%-*} ${M,,} ${M/a/o} ${M:4:4} ${#M}",
    "sums": "N=2; let N+=1; ((N++)); vllm serve m --x $((N * 1024)) $(( ($N + 1) / 2 )) $((N > 3 ? 1 << 4 : 0))",
    "if": """A=1; if [ -z "$NO" ] && [[ $A == 1* || -n $NO ]]; then X=a; elif true; then X=b; else X=c; fi
        [ "$A" -gt 1 ] && X=d; test $A != 1 || Y=e; if ! (( A )); then Y=f; fi; vllm serve m --x $X $Y""",
    "patterns": 'A=on; [[ $A =~ ^(1|on)$ ]] && X=a; [[ $A =~ "o." ]] || Y=b; vllm serve m --x $X $Y',
    "a list": 'G=0,1,2; IFS=, read -ra A <<< "$G"; read -a B <<< "a  b"; vllm serve m --x ${#A[@]} ${A[1]} ${B[1]}',
    "an empty list": 'read -ra MORE <<< "${ABSENT:-}"; vllm serve m --x "${MORE[@]}" --y',
    "a loop that sleeps": 'for n in 1 2 3 4; do A+=($n); sleep 0; done; vllm serve m --x "${A[@]}"',
    "case": 'P=${1:-long}; case "$P" in short|s) N=1;; lo*) N=2;; *) exit 1;; esac; vllm serve m --x $N',
    "loops": """for i in {1..3} $(seq 5 6); do [ $i = 2 ] && continue; A+=($i); done
        for ((i = 0; i < 2; i++)); do A+=(n$i); done; vllm serve m --x "${A[@]}" """,
    "options": """set -- --n 4 --other; while [[ $# -gt 0 ]]; do case $1 in --n) N=$2; shift 2;; *) R+=("$1"); shift;;
        esac; done; vllm serve m --x $N "${R[@]}" """,
    "functions": """X=outer; f() { local X=$1; shift; Y="$X $*"; return; Y=late; }
        main() { f a b; vllm serve m --x $X "$Y" "$@"; }; main --z""",
    "subshells": "A=1; (A=2); A=3 true; echo | A=4; { B=5; }; vllm serve m --x $A $B",
    "eval": """C="vllm serve m"; C="$C --x '{\\"a\\": 1}'"; eval "$C" """,
    "a command in an array": 'C=(vllm serve m --x "a b"); echo "${C[@]}" > /dev/null; "${C[@]}"',
    "here documents": """N=2; J=$(cat <<END
{"n": $N, "p": "\\$"}
END
); read -r -d '' K <<'END'
{"k": "$N"}
END
vllm serve m --j "$J" --xk "$K" """,
    "paths": 'D="$(cd "$(dirname "$0")" && pwd)"; vllm serve m --x $D/t ~/u "$(basename /a/b)" $PWD $(id -u)',
    "redirections": "vllm serve m 2>&1 --x 1 < /dev/null | cat &\nwait",
    "a branch that ends it": "if true; then vllm serve m --x 1; exit; fi; vllm serve m --x 2",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_engine_gets_the_words_that_bash_would_give_it(imported, name):
    imported.beside("recipe", 'vllm() { printf "%s\\0" "$@"; }\n' + SCRIPTS[name])
    options = {"cwd": imported.folder, "env": {"HOME": "/home/op", "PATH": "/usr/bin:/bin"}, "text": True}
    words = subprocess.check_output(["bash", imported.folder / "recipe"], **options).split("\0")
    assert imported(SCRIPTS[name])["engine_args"] == words[2:-1]


@pytest.mark.parametrize(
    "line",
    [
        "export A=1; B=2; {}",
        "A=1 exec {}; vllm serve other",
        "nohup env -u C A=1 {} > log 2>&1 &",
        "sudo -E -u op A=1 numactl --interleave=all timeout 5h {} |& tee -a log",
        "A=1 uv run --python python3.12 --with vllm {}",
        "set -a; A=1; set +a; B=2; cd /srv && {}",
        "export A=1 B=2; unset B; bash -euo pipefail -c '{}'",
        "ssh -p 22 op@gpu 'A=1 {}'",
        "bash <<END\nexport A=1\n{}\nEND",
        "cat > /tmp/inner.sh <<'END'\nA=1 {}\nEND\nchmod +x /tmp/inner.sh; /tmp/inner.sh",
        'tmux new -d -s llm "A=1 {}"',
        "```bash\n$ A=1 {}\n```",
        "export A=1; while true; do {}; sleep 5; N=$((N + 1)); done",
        "A=1 {} & while (( T < 9000 )); do curl -sf localhost && break; T=$((T + 1)); done",
        "export A=1; $SUDO {}; until curl -sf localhost; do sleep 1; done",
        'export A=1; case "$1" in start) {};; stop) pkill -f "vllm serve";; *) exit 1;; esac',
    ],
)
def test_the_launch_is_found_behind_whatever_starts_it(imported, line):
    config = imported(line.format("vllm serve org/m -tp 2"))
    assert (config["model"], config["parallel"], config["env"]) == ("org/m", {"tp": 2}, {"A": "1"})


@pytest.mark.parametrize(
    ("start", "python"),
    [
        ("python3 -u -m vllm.entrypoints.openai.api_server --model", None),
        ("/usr/local/bin/vllm serve", None),
        ("/opt/env/bin/vllm serve", "/opt/env/bin/python"),
        ("python3.12 -m sglang.launch_server --model", "python3.12"),
        ("cd /srv; source env/bin/activate; python -m sglang.launch_server --model", "/srv/env/bin/python"),
        ("export PATH=~/.venv/bin:$PATH; vllm serve", "/home/op/.venv/bin/python"),
    ],
)
def test_a_stated_interpreter_is_kept(imported, start, python):
    assert imported(f"{start} org/m").get("python") == python


@pytest.mark.parametrize("between", ["\\ \n", "\\  # why\n", "\\\n\n", "\\\n  # --old \\\n", "\\\n# why\n"])
def test_a_continuation_that_pasting_broke_loses_no_flag(imported, between):
    assert imported(f"vllm serve m --a {between}  --b")["engine_args"] == ["--a", "--b"]
    assert "a shell would end the command here" in imported.notes


def test_files_beside_the_script_and_the_shells_variables_count(imported):
    imported.beside("site.env", "TP=4\r\nexport NCCL_DEBUG=WARN\r\n")
    script = (
        "[ -f site.env ] && . ./site.env\n. absent.env || true\nvllm serve m -tp $TP --port ${PORT:-81} $EXTRA_ARGS"
    )
    config = imported(script, PORT="82", OTHER="1")
    assert (config["parallel"], config["listen"], config["env"]) == ({"tp": 4}, "0.0.0.0:82", {"NCCL_DEBUG": "WARN"})
    for message in ("environment: PORT", "line 2: absent.env is not read", "$EXTRA_ARGS, which is not set"):
        assert message in imported.notes


def test_nothing_is_run_and_what_does_not_reach_the_launch_is_only_a_note(imported):
    config = imported(f"""\
        LOG=$(touch {imported.folder}/ran; date).log
        touch {imported.folder}/ran
        [ -d /absent/model ] || {{ echo "no model"; exit 1; }}
        if docker ps | grep -q llm; then docker rm -f llm; fi
        export VLLM_HOST_IP=$(hostname -I) LD_LIBRARY_PATH=/cuda:$LD_LIBRARY_PATH
        vllm serve m --master-addr "$(hostname)" > "$LOG"
        """)
    assert config["env"] == {"LD_LIBRARY_PATH": "/cuda"} and not list(imported.folder.iterdir())
    for message in ("touch (line 2)", "line 3: the script would give up", "line 5: VLLM_HOST_IP depends on the output"):
        assert message in imported.notes


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "\nN=$(nvidia-smi -L | wc -l)\nvllm serve m -tp $((N * 2))",
            "line 2: -tp depends on the output of `nvidia-smi`",
        ),
        ("vllm serve m \\\n --x `cat f`", "line 2: --x depends on the output of `cat`"),
        ("vllm serve m $(./flags)", "line 1: a word depends on the output of `./flags`"),
        ("export CUDA_VISIBLE_DEVICES=$(pick)\nvllm serve m", "line 1: CUDA_VISIBLE_DEVICES depends on"),
        ("G=$(pick)\ndocker run x bash -c \"vllm serve m --x '${G:-1}'\"", "line 1: --x depends on the output of"),
        ("N=1\nif lspci | grep -q H100; then N=2; fi\nvllm serve m -tp $N", "line 2: -tp depends on a condition"),
        ("\n$(which vllm) serve m", "line 2: the program depends on the output of `which`"),
        ("read -p 'which? ' M\nvllm serve $M", "line 1: the model depends on what `read` reads"),
        ("\nvllm serve $MODEL --port 1", "line 2: the model depends on $MODEL, which is not set"),
        ('M="$1"\nvllm serve "$M"', "line 1: the model depends on the script's argument $1"),
        ("vllm serve m --seed $SEED --x", "line 1: --seed depends on $SEED"),
        ("vllm serve --model <model> --port 1", "line 1: write a value in place of the <placeholder>"),
        ("vllm serve m --a\n  --b", "line 2: it begins with a flag"),
        ("\nvllm serve m --x 'a", "line 2: this is not a shell command"),
        ("vllm serve a --port 1 &\nvllm serve b --port 2", "line 2: this starts another server than line 1"),
        ("# vllm serve m\necho vllm serve m\npython train.py", "line 3: no launch of vLLM or SGLang is found"),
        ("\nDear all, the server is up", "line 2: no launch"),
        ("", "line 1: no launch"),
        ("f() { f; }; f", "line 1: it is nested too deeply"),
        ("for a in {1..99}; do for b in {1..99}; do : {1..999}; done; done", "line 1: the script is too long"),
        ("while [ 1 ]; do N=$((N + 1)); done\nvllm serve m -tp $N", "line 1: -tp depends on a condition"),
        ("A=x; for i in {1..99}; do A=$A$A; done", "line 1: a word grows past the limit"),
    ],
)
def test_what_cannot_be_known_is_refused_with_its_line(imported, script, message):
    assert message in imported.refusal(script)


def test_a_check_that_may_pass_is_not_said_to_give_up(imported):
    imported("command -v curl || exit 1\nvllm serve m")
    assert "give up" not in imported.notes


def test_a_conda_environment_is_left_to_the_python_key(imported):
    imported("conda activate chat\nvllm serve m")
    assert "line 1: conda is left out; set `python`" in imported.notes


@pytest.mark.parametrize("launch", ['python3 "${words[@]}"', "vllm $words", "$words --port 1"])
def test_a_launch_that_is_a_commands_output_is_refused_for_that(imported, launch):
    assert "line 1: the command depends on the output of `make-flags`" in imported.refusal(
        f"words=($(make-flags))\n{launch}"
    )


def test_a_script_takes_its_arguments(imported):
    script = 'M=$1; shift; vllm serve "$M" --port "${1:-80}" "${@:2}"'
    config = imported(script, arguments=["org/m", "81", "--x", "a b;$c"])
    assert (config["model"], config["listen"], config["engine_args"]) == ("org/m", "0.0.0.0:81", ["--x", "a b;$c"])
    assert "after `--`" in imported.refusal(script)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("vllm serve m", "this file takes none"),
        ("while getopts p: flag; do P=$OPTARG; done; vllm serve m --port ${P:-80}", "`getopts` is not followed"),
    ],
)
def test_arguments_that_would_be_lost_are_refused(imported, script, reason):
    assert reason in imported.refusal(script, arguments=["-p", "81"])


@pytest.mark.parametrize(
    "loop", ["for try in $(seq 1 900)", "for ((try = 0; try < 900; try++))", "until [ $((++try)) -gt 900 ]"]
)
def test_a_loop_that_only_waits_is_passed_over(imported, loop):
    body = 'for peer in a b c; do ssh $peer "docker ps | grep llm" || ssh $peer "docker logs llm"; done; sleep 3'
    assert imported(f"{loop}; do {body}; done\nvllm serve m &\n{loop}; do {body}; done")["model"] == "m"


def test_a_loop_that_sleeps_between_launches_loses_no_node(imported):
    launch = "N=$n vllm serve m -tp 12 --nnodes 12 --node-rank $n"
    config = imported(f"for n in $(seq 0 11); do ssh gpu$n {launch}; sleep 1; done")
    assert [node["env"]["N"] for node in config["placement"]] == [str(number) for number in range(12)]


@pytest.mark.parametrize(
    "statement",
    [
        "A=" + "a" * 60 + "!; [[ $A =~ ^(a+)+$ ]] && X=1",
        "A=" + "a" * 60 + "; [[ $A =~ (a|aa)*b ]] && X=1",
        "A=a; for i in {1..16}; do A=$A$A; done; for i in {1..99}; do [[ $A =~ .*.*.*b ]]; done",
        "A=a; for i in {1..16}; do A=$A$A; done; for i in {1..99}; do case $A in *$A$i*) ;; esac; done",
        "A=" + "a" * 290 + "; for i in {1..99}; do for j in {1..99}; do B=${A##" + "*a" * 99 + "$i$j}; done; done",
        "A=(x); for i in {1..99}; do A=(${A[@]} ${A[@]}); done",
        "f() { f | f; }; f",
        "X=" + "$(" * 4000 + ")" * 4000,
    ],
    ids=range(8),
)
def test_what_blows_up_is_soon_refused_with_its_line(imported, statement):
    start_s = time.process_time()
    assert imported.refusal(f"\n{statement}\nvllm serve m").startswith("line ")
    assert time.process_time() - start_s < 5


def test_a_time_bound_whose_error_is_swallowed_still_refuses_the_script(imported, monkeypatch):
    note = Findings.note

    def note_as_the_time_ends(findings, *args):
        with contextlib.suppress(Refusal):  # as a finalizer does, if the signal comes while it runs
            signal.raise_signal(signal.SIGPROF)
        note(findings, *args)

    monkeypatch.setattr(Findings, "note", note_as_the_time_ends)
    assert "takes too long" in imported.refusal("source /no/such/file || true\nvllm serve m")


@pytest.mark.parametrize(
    ("script", "values"),
    [
        ("case a in a) A=1;& b) A=2;; *) A=3;; esac; vllm serve m --x $A", ["2"]),
        ("case a in a) A=1;;& b) A=2;; *) A+=3;; esac; vllm serve m --x $A", ["13"]),
        ("case 7 in *[^0-9]*) A=1;; *) A=2;; esac; vllm serve m --x $A", ["2"]),
        ("vllm serve m --x chat{,-fast} '{1,2}'", ["chat", "chat-fast", "{1,2}"]),
        ("A=(a b c); unset 'A[1]'; vllm serve m --x \"${A[@]}\"", ["a", "c"]),
        ("export A=1; export -n A; systemd-run -p MemoryMax=9G vllm serve m --x $A", ["1"]),
    ],
)
def test_rarer_forms_give_what_bash_gives(imported, script, values):
    document = imported(script)
    assert document["engine_args"] == ["--x", *values] and "env" not in document


@pytest.mark.parametrize(
    "script",
    [
        "case big in @(big|huge)) A=1;; *) A=2;; esac; vllm serve m --x $A",
        "if [[ 8 == [[:digit:]] ]]; then A=1; else A=2; fi; vllm serve m --x $A",
        'add() { local -n list=$1; list+=(--api-key abcd); }; A=(); add A; vllm serve m "${A[@]}"',
    ],
)
def test_a_form_that_is_not_followed_is_refused_and_never_guessed(imported, script):
    assert "import --running" in imported.refusal(script)


def test_a_relative_cache_stays_the_same_folder_after_a_cd(imported):
    document = imported("cd /srv/llm; HF_HOME=./hf PYTHONPATH=src:/lib MODEL_PATH=org/m vllm serve org/m")
    assert document["env"] == {"HF_HOME": "/srv/llm/hf", "PYTHONPATH": "/srv/llm/src:/lib", "MODEL_PATH": "org/m"}
