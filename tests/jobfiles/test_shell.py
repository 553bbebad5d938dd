"""Launch scripts. Where a script decides everything itself, bash is the oracle."""

import shutil
import subprocess

import pytest

from zsim import ScenarioError
from zsim.jobfiles.shell.script import interpret
from zsim.jobfiles.shell.unknown import readable, unset

SCRIPTS = r"""
A=3; B=$((A * (2 + 2) / 5 - 2 ** 2 % 3)); C=`expr $A \* 4`; D=$(expr 7 / 2); launch $B $C $D $[A+1]
---
A=2; let B=A*3; ((B += 1)); ((A++)); launch $A $B $(( A > 2 ? 5 : 6 )) $((-7 / 2)) $(( ${A}*${B} ))
---
X=(--a 1 "--b c"   # --gone 2
  --d=4); X+=(--e); launch ${X[@]} "${X[@]}" "${X[*]}" ${#X[@]} ${X[1]} $X
---
O=" \
  --a 1 \
  --b"; O="$O --c"; O+=" --d 'x'"; launch $O "$O" '$O' a"b"'c'$O
---
launch ${U:-8} ${U:-"9"} ${V:=5} $V ${V:+--v $V} ${U:+--u} "${U-x y}" ${U:-${W:-7}} --k=${U:-a}b
---
M=org/Some-Model.v1; launch ${M##*/} ${M%.*} ${M/Some/any} ${M,,} ${#M} ${M%%/*} ${M:0:3}
---
S=70B; if [ $S = 8B ]; then N=1; elif [[ $S == 7* && ! -z $S ]]; then N=2; else N=3; fi; launch $N
---
T=2; [ "$T" -gt 1 -a x = x ] && F=--sp || F=; (( T == 3 )) && F=no; test -z "$U" || F=no; launch $F
---
S=b; case $S in a) N=1;; b|c) N=2; M=3;; *) exit 1;; esac
case "$S" in "b") K=4 ;; esac; launch $N $M $K
---
C="launch --a 1"; C="$C --b \"x y\""; echo $C; eval $C
---
C=(launch --a 1); "${C[@]}" --b 2>&1 | cat
---
L="launch --a"; E=; $L $E "$E" ${E} 2 "$@"
---
go() { local n=$1; shift; launch --n $n "$@"; }; go 4 --x
---
for n in 1 2; do A="$A --n$n"; done; launch ${A:-none} \
  --x `# a comment` \
  --y
---
export A=4 B=5; declare -a Q=(1 2); readonly R=6; unset B; launch $A ${B:-0} ${Q[1]} $R
---
declare -A S=([small]=1 [big]=8); K=big; launch ${S[$K]} ${S[small]}
---
launch $(echo 12)
---
if [ -z "$N" ]; then N=8; fi; if [ "$#" -gt 0 ]; then N=$1; fi; launch $N
---
P=true; if $P; then A=1; fi; if [ "$P" != "true" ]; then A=2; fi; if ! $P; then A=3; fi; launch $A
---
A=1
B=${A}x$A
launch --a=$A --b="$B" --c '{"k": 1}' --d "{\"k\": $A}" 1e-5 é "$A"/"$B" $A$B $A-$B $A.$B
---
OPTS="
    --a 1
    --b ${U:-2}
    $(echo --c) $((1+1))
"
launch $OPTS
---
read -r -d '' O <<EOF
--a 1 \
--b 2
EOF
P=$(cat <<EOF
--c 3
EOF
)
launch $O $P
---
N=2; M=$((N*8)); export L="launch \
    --n $M \
    "; bash -c "$L --z"
"""
DECIDED = SCRIPTS.split("---")


def words_of(script):
    commands = interpret(script, {}, lambda _: None).commands
    return next(command.words[1:] for command in commands if command.words[0] == "launch")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("script", DECIDED, ids=range(len(DECIDED)))
def test_the_words_are_those_that_bash_gives(script):
    stub = "launch() { printf '%s\\0' \"$@\" >&3; }; export -f launch; exec 3>&1 1>/dev/null\n"
    ran = subprocess.run(
        ["bash", "-c", stub + script], capture_output=True, env={"PATH": "/usr/bin:/bin"}
    )
    assert [word for word in words_of(script) if word != unset("A")] == ran.stdout.decode().split(
        "\0"
    )[:-1]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("launch $1/x $(date +%F) $((NODES * 8))", ["$1/x", "$(date +%F)", "$NODES"]),
        ('[ -z "$1" ] && exit 1\nif [ $# -lt 2 ]; then exit; fi; launch 1', ["1"]),
        ("cd /x || exit; if [ -f y ]; then N=1; else N=1; fi; launch $N", ["1"]),
        ("if [ -f y ]; then N=1; else N=2; fi; launch $N", ["the condition on line 1"]),
        (
            "A=(--a 1); if [ -d x ]; then A+=(--load x); fi; launch ${A[@]}",
            ["--a", "1", "--load", "the condition on line 1"],
        ),
        ('launch $(echo "4 * 8" | bc)', ["32"]),
        ("N=4; while [ $# -gt 0 ]; do N=$1; shift; done; launch $N", ["4"]),
    ],
)
def test_what_only_running_would_tell_stays_unknown(script, words):
    assert list(map(readable, words_of(script))) == words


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
    ],
)
def test_a_script_past_the_limits_is_refused(script):
    with pytest.raises(ScenarioError):
        interpret(script, {}, lambda _: None)
