"""Launch scripts. Where a script decides everything itself, bash is the oracle."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest

from zsim import ScenarioError
from zsim.jobfiles.shell.script import Shell
from zsim.jobfiles.shell.unknown import readable, without_unset

DECIDED = (Path(__file__).parents[1] / "data/shell_scripts.txt").read_text().split("---")


def run(script, decisions=None):
    shell = Shell(script, {}, lambda _: None, lambda words: words[0] == "launch")
    return shell.interpret(decisions or {})


def words_of(script):
    return run(script).launches[0].words[1:]


def words_from_bash(script):
    stub = "launch() { printf '%s\\0' \"$@\" >&3; }; export -f launch; exec 3>&1 1>/dev/null\n"
    ran = subprocess.run(
        ["bash", "-c", stub + script],
        capture_output=True,
        env={"PATH": "/usr/bin:/bin"},
        stdin=subprocess.DEVNULL,
        timeout=60,
    )
    return ran.stdout.decode().split("\0")[:-1]


needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


@needs_bash
@pytest.mark.parametrize("script", DECIDED, ids=range(len(DECIDED)))
def test_the_words_are_those_that_bash_gives(script):
    words = [word for word in words_of(script) if without_unset(word) or not word]
    assert words == words_from_bash(script)


def drawn_script(draw, on_machine=()):
    """A script that computes A, B and C. The conditions `on_machine` may stand among its own."""

    def sum_(depth=2):
        if not depth or draw.random() < 0.3:
            return draw.choice(["A", "$B", "${C}", "3", "010", "-2", "${#L[@]}", "L[1]"])
        a, b, c = (sum_(depth - 1) for _ in range(3))
        sign = draw.choice(["+", "-", "*", "<", ">=", "==", "&&", "||", "&", "^"])
        return draw.choice([f"{a} {sign} {b}", f"({a}) % 7", f"({a} ? {b} : {c})", f"!({a}) / 2"])

    def test():
        own = [f"(( {sum_()} ))", '[ "$A" -gt "$B" ]', "[[ $C == *[1-4] || $A -le 2 ]]", "true"]
        return draw.choice(["", "! "]) + draw.choice([*own, "[[ $B =~ ^-?[0-5]$ ]]", *on_machine])

    def statement(depth, jumps=()):
        name = draw.choice("ABC")
        if not depth:
            plain = [f"{name}=$(({sum_()}))", f"(({name}++))", f"L+=(${name})", f"L[1]=${name}"]
            return draw.choice([*plain, f"{name}=$(echo ${draw.choice('ABC')})", *jumps])
        a, b = (statement(depth - 1, jumps) for _ in range(2))
        alone, in_loop = statement(depth - 1), statement(depth - 1, ("break", "continue"))
        called, function = (
            statement(depth - 1, ("return 1", "return 0")),
            f"f{draw.randrange(10**9)}",
        )
        return draw.choice(
            [
                f"if {test()}; then {a}; else {b}; fi",
                f"{{ {test()} && {{ {a}; }} || {{ {b}; }}; }}",
                f"for i{depth} in 1 2 3; do {in_loop}; {name}=$(({name} + i{depth})); done",
                f"case ${name} in 1|2) {a};; *[3-5]) {b};; esac",
                f"( {alone} ); {a}",
                f"{function}() {{ local {name}=4; {called}; B=$((B + 1)); }}; "
                f"{function} || {{ {b}; }}",
            ]
        )

    body = "\n".join(statement(draw.randrange(4)) for _ in range(4))
    return f'A=1 B=2 C=3 L=(4 5)\n{body}\nlaunch $A $B $C "${{L[@]}}"\n'


@needs_bash
@pytest.mark.parametrize("seed", range(15))
def test_drawn_scripts_give_what_bash_gives(seed):
    script = drawn_script(random.Random(seed))
    assert words_of(script) == words_from_bash(script)


@needs_bash
@pytest.mark.parametrize("seed", range(15))
def test_what_is_known_under_an_open_condition_holds_for_both_outcomes(seed):
    script = drawn_script(random.Random(seed), on_machine=["probe"] * 4)
    open_ = run(script)
    for holds in (True, False):
        truth = words_from_bash(f"probe() {{ {str(holds).lower()}; }}\n{script}")
        assert run(script, dict.fromkeys(open_.conditions, holds)).launches[0].words[1:] == truth
        for word, true in zip(open_.launches[0].words[1:4], truth, strict=False):
            assert word == true or readable(word) == "probe"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("launch $1/x $(date +%F) $((NODES * 8))", ["$1/x", "$(date +%F)", "$NODES"]),
        ('[ -z "$1" ] && exit 1\nif [ $# -lt 2 ]; then exit; fi; launch 1', ["1"]),
        ("cd /x || exit; if [ -f y ]; then N=1; else N=1; fi; launch $N", ["1"]),
        ("if [ -f y ]; then N=1; else N=2; fi; launch $N $((N + 1))", ["[ -f y ]"] * 2),
        ('launch $(echo "4 * 8" | bc) <path to data>', ["32", "<path to data>"]),
        ("N=4; while [ $# -gt 0 ]; do N=$1; shift; done; launch $N", ["4"]),
        ("N=4 M=1; while probe; do N=$((N + 1)); done; launch $N $M", ["the loop on line 1", "1"]),
        ("N=4; for f in *.txt; do N=5; done; launch $N", ["*.txt"]),
        (f"N=4; [[ {'a' * 60} =~ {'a*' * 19}b ]]; launch $N", ["4"]),
        ("N=4; read N < file; launch $N", ["read N"]),
        ("N=4; declare -n R=N; R=5; launch $N", ["$N"]),
        ("N=4; source site.env; M=2; launch $N $M", ["source site.env", "2"]),
        ('N=4; source venv/bin/activate; eval "$(conda shell.bash hook)"; launch $N', ["4"]),
        ("N=4; while true; do launch $N && break; sleep 1; done", ["4"]),
    ],
)
def test_what_only_running_would_tell_stays_unknown(script, words):
    assert list(map(readable, words_of(script))) == words


def test_a_sure_failure_ends_a_script_under_errexit():
    assert run("set -e; n=0\n((n++))\nlaunch").exit_line == 2


def test_nothing_is_run(tmp_path):
    mark = tmp_path / "mark"
    words_of(f"touch {mark}; A=$(touch {mark}); eval 'touch {mark}'; echo > {mark}; launch")
    assert not mark.exists()


@pytest.mark.parametrize(
    "script",
    [
        "f() { f; }; f",
        "A=xx; " + "A=$A$A; " * 40,
        "L='1 2 3 4 5 6 7 8 9'; " + "for i in $L; do " * 9 + "A=" + "; done" * 9,
        "x=aaaaaaaaaa; " + "x=$x$x; " * 14 + "y=${x//a/$x}",
        "a0=1; " + "".join(f"a{n + 1}=a{n}+a{n}; " for n in range(40)) + "x=$((a40))",
        "echo {1..999999999}",
        "echo $(seq 999999999999)",
        "i=0; while :; do i=$((i + 1)); done",
        "echo " + "$(" * 5000,
    ],
    ids=range(9),
)
def test_a_script_past_the_limits_is_refused(script):
    with pytest.raises(ScenarioError, match=r"the limit|nested too deeply"):
        run(script)
