"""Values stay data: every command here really runs, in each shell that is installed."""

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.marks import IS_LONG, slow

from saage.errors import StepError
from saage.spec.templates import TemplateProblem, command_names, render_command
from saage.spec.templates.shell_scanner import producers
from saage.values import Spelled

SHELLS = [
    shell
    for shell in (["dash"], ["bash"], ["bash", "--posix"], ["busybox", "sh"])
    if shutil.which(shell[0])
]
BASH = [shell for shell in SHELLS if shell[0] == "bash"]
NASTY = [
    *("", " ", "plain", "7", "-n", "if", "A=b", "*", "~", "{a,b}", "#", "}", ")", "&", "é✓", "\\"),
    *("'", '"', "\\'", "\\\n", "a  b\tc", "\ttab\n\ttab", "end\n\n", "\r\n", "\x01\x7f", "$HOME"),
    *("EOF", "EOF\ntouch canary\n", "\tEOF", "{{ 1 }}", "!!", "a[$(touch canary)]"),
    *("$(touch canary)", "`touch canary`", "; touch canary", "\ntouch canary\n"),
    *("'; touch canary; '", '"; touch canary; "', "\\`touch canary\\`", "\\$(touch canary)"),
]
# A command, and what it prints, with @ for the value.
POSITIONS = [
    ("printf '<%s>' {{ x }} a{{ x }}b {{ x }}{{ x }}", "<@><a@b><@@>"),
    (
        "printf '<%s>' \"{{ x }}\" \"a {{ x }} 'b'\" '{{ x }}' 'a \"{{ x }}'",
        "<@><a @ 'b'><@><a \"@>",
    ),
    ('printf %s "$(printf %s. \'{{ x }}\' "{{ x }}" {{ x }})"', "@.@.@."),
    ('printf %s "`printf %s. \'{{ x }}\' \\"{{ x }}\\" {{ x }}`"', "@.@.@."),
    ('v=`w=\\`printf %s. {{ x }}\\`; printf %s "$w"`; printf %s "$v"', "@."),
    ("printf '<%s>' ${u:-{{ x }}} \"${u:-{{ x }}}\" ${u:-'{{ x }}'}", "<@><@><@>"),
    ('printf \'<%s>\' "${u:-\'{{ x }}\'}" "${u:-"{{ x }}"}"', "<'@'><@>"),
    ("v={{ x }}z; printf '<%s>' \"${v#{{ x }}}\" \"${v#'{{ x }}'}\"", "<z><z>"),
    ("# it's {{ x }}\nprintf %s a#{{ x }} # \"{{ x }}", "a#@"),
    ("case z{{ x }} in {{ x }}) echo no;; q|z{{ x }}) printf %s {{ x }};; esac", "@"),
    ("printf %s \"$(case a in b) ;; a) printf %s. '{{ x }}';; esac)'{{ x }}'\"", "@.'@'"),
    ("printf %s \"$( (printf %s. {{ x }}); printf %s. '{{ x }}' # )\n)\"", "@.@."),
    ("cat <<EOF\n{{ x }}\n'{{ x }}' \"{{ x }}\" $((1 + 1))\nEOF", "@\n'@' \"@\" 2\n"),
    ("cat <<'EOF'\n{{ x }}\n$u `a` \\ \\{{ x }} ${{ x }}\\\nEOF", "@\n$u `a` \\ \\@ $@\\\n"),
    ('cat <<"E F"\n{{ x }}\nE F\ncat << \\E\n{{ x }}$u\nE', "@\n@$u\n"),
    ("cat <<-EOF\n\t{{ x }}\n\tEOF\ncat <<-'EOF'\n\t\t{{ x }}\n\tEOF", "@\n@\n"),
    ("cat <<A; cat <<'B'; printf %s '{{ x }}'\n{{ x }}'\nA\n{{ x }}\"\nB", "@'\n@\"\n@"),
    ("cat <<'EOF'\nit's $u\nEOF\nprintf %s {{ x }}", "it's $u\n@"),
    ("cat <<EOF\n$(printf %s. '{{ x }}') ${u:-{{ x }}} `printf %s. {{ x }}`\nEOF", "@. @ @.\n"),
    ('v=1; printf %s "$v\\\n{{ x }}"', "1@"),
    ("cat <<EOF\na\\\nEOF\n'{{ x }}'\nEOF", "aEOF\n'@'\n"),
    ("printf %s \"$(cat <<'EOF'\n) {{ x }}.\nEOF\n)\"", ") @."),
    ("printf '<%s>' \\{{ x }} \"\\{{ x }}\" '\\{{ x }}' \\\\{{ x }}", "<@><\\@><\\@><\\@>"),
    ('v=1; printf \'<%s>\' ${{ x }} "${{ x }}" "$v{{ x }}" $v{{ x }}', "<$@><$@><1@><1@>"),
    ('V={{ x }}; export W={{ x }}; X={{ x }} printenv X; printf %s "$V$W"', "@\n@@"),
    ("{{ 'printf' }} %s {{ x }}>&1", "@"),
    ('f() { printf %s {{ x }}; }; for v in {{ x }}; do f; printf %s "$v"; done', "@@"),
    ("{% for v in [x, x] %}{% if true %}printf %s '{{ v }}';{% endif %}{% endfor %}", "@@"),
    ("{% set v %}a {{ x }}{% endset %}printf '<%s>' {{ v }}", "<a @>"),
    ("{% set v %}printf %s '{{ x }}'{% endset %}{{ v | raw }}", "@"),
    ("{% macro m(v) %}printf %s {{ v }};{% endmacro %}{{ m(x) | raw }}", "@"),
    (
        "{% macro m() %}printf %s {{ caller() }}{% endmacro %}{% call m() %}{{ x }}{% endcall %}",
        "@",
    ),
    ("printf '<%s>' {% filter replace('%', '') %}a {{ x }}{% endfilter %}", "<a @>"),
    ("printf '<%s>' {{ ('a;' | raw) ~ x }} {{ [x, x] }} {{ [] }}", "<a;@><@><@>"),
]


def rendered(text, **names):
    return render_command(text, names, pytest.fail)


def run(shell, scripts, folder):
    """What each script prints, in one process. Like a run, it reaches the shell by `eval`."""
    quoted = ("'" + script.replace("'", "'\\''") + "'" for script in scripts)
    program = "".join(f"(set -e; eval {script}) </dev/null; printf '\\0'\n" for script in quoted)
    (folder / "program").write_bytes(program.encode())
    done = subprocess.run([*shell, "program"], cwd=folder, capture_output=True, check=True)
    assert not (folder / "canary").exists()
    assert done.stderr == b""
    return done.stdout.decode(errors="replace").split("\0")[:-1]


def check(cases, folder, shells=SHELLS):
    """Both the script and the command as it is shown print what is expected."""
    scripts = [(script, expected) for command, expected in cases for script in command[:2]]
    for shell in shells:
        outputs = run(shell, [script for script, _ in scripts], folder)
        for (script, expected), output in zip(scripts, outputs, strict=True):
            assert output == expected, (shell, script)


@pytest.mark.parametrize(("text", "expected"), POSITIONS)
def test_a_value_is_data_in_every_position(text, expected, tmp_path):
    values = [*NASTY, "".join(NASTY)] if IS_LONG else NASTY[::9]
    values += ["EOF", "\t" + "".join(NASTY)]
    check([(rendered(text, x=x), expected.replace("@", x)) for x in values], tmp_path)


def test_every_nasty_value(tmp_path):
    text = "printf '<%s>' {{ x }} \"{{ x }}\" '{{ x }}' \"${u:-{{ x }}}\"; cat <<-EOF\n{{ x }}\nEOF"
    check([(rendered(text, x=x), f"<{x}>" * 4 + x + "\n") for x in NASTY], tmp_path)


def backticks(command):
    return "`" + command.replace("\\", "\\\\").replace("`", "\\`") + "`"


def nest(layers):
    """A command with a value deep inside it, and what it prints."""
    command, output = "printf %s {{ x }}.", "@."
    for depth, (text, prints) in enumerate(layers):
        inner = f"$( {command}\n)" if "$(_)" in text else backticks(command)
        command = text.replace("$(_)", "`_`").replace("EOF", f"Z{depth}").replace("`_`", inner)
        output = prints.replace("_", output)
    return command, output


LAYERS = [
    ("printf %s \"{{ x }}'$(_)'{{ x }}\"'{{ x }}'{{ x }}.", "@'_'@@@."),
    ("v=`_`; printf %s \"$v\"'{{ x }}.'", "_@."),
    ('printf %s "${u:-$(_){{ x }}}."', "_@."),
    ('printf %s ${u:-"$(_)"{{ x }}}.', "_@."),
    ("case a in (b) ;; a|c) printf %s \"$(_)\" '{{ x }}.';; esac", "_@."),
    ('if true; then (printf %s "$(_)"); fi # \'{{ x }}\nprintf %s {{ x }}.', "_@."),
    ("cat <<EOF\n'{{ x }}$(_)\"\n{{ x }}\nEOF\nprintf .", "'@_\"\n@\n."),
    ('cat <<\'EOF\'; printf %s "$v"\n`{{ x }}$\nEOF\nv=$(_); printf %s "$v"', "`@$\n_"),
]
# No Z: dash garbles a line that starts like its delimiter and goes on with a non-ASCII character.
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0Z"), max_size=3)
VALUES = st.lists(st.sampled_from([*NASTY, "\nZ0\n", "\nZ1\n"]) | TEXT, max_size=4).map("".join)
NESTED = st.tuples(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4), VALUES)


@slow
@settings(max_examples=400 if IS_LONG else 12)
@given(st.lists(NESTED, min_size=8, max_size=8))
def test_nesting_to_any_depth(tmp_path_factory, examples):
    cases = []
    for layers, x in examples:
        text, output = nest(layers)
        cases.append((rendered(text, x=x), output.replace("@", x)))
    check(cases, tmp_path_factory.mktemp("nested"))


@given(st.lists(st.sampled_from([*"'\"`\\$(){}[]#|;<-\n E", "<<", "case ", " in ", " {{ x }}"])))
def test_any_text_renders_or_is_refused_and_never_holds_the_value(parts):
    value = "$(touch canary)"
    try:
        script = rendered("".join(parts), x=value).script
    except StepError as error:
        assert error.kind == "expression"
    else:
        assert value not in script.removeprefix(f"_saage_1='{value}'; ")


def test_lists_numbers_and_mappings(tmp_path):
    names = {"xs": ["a b", Spelled("3.10"), {"k": [1]}], "empty": [], "n": -3, "digits": "12"}
    cases = [
        ("printf '<%s>' {{ xs }} {{ empty }}", '<a b><3.10><{"k": [1]}>'),
        ("printf '<%s>' \"{{ xs[:2] }}\" a={{ empty }}", '<["a b", 3.10]><a=[]>'),
        ("printf '<%s>' a {{ '-v' if empty }} {{ '' }}", "<a><>"),
        ("echo $((1-{{ n }})) \"$(( ({{ digits }}) << 1 ))\" '{{ n }}'", "4 24 -3\n"),
        ("echo $(( $(printf %s {{ xs[0] }} | wc -c) + ${u:-{{ n }}} ))", "0\n"),
        ("{{ 'echo a; echo b' | raw }} {{ ['|', 'wc', '-l'] | raw }} | tr -d ' '", "a\n1\n"),
        ("printf %s {{ '\"' | raw }}'{{ xs[0] }}\"", "'a b"),
        ("v='a bc'; cat <<E\n${v#{{ xs[0] }}}\nE", "c\n"),
        ("v=abc; echo ${#v} {% raw %}'{{ v }}'{% endraw %}", "3 {{ v }}\n"),
    ]
    check([(rendered(text, **names), output) for text, output in cases], tmp_path)


def test_what_only_bash_has(tmp_path):
    x = "".join(NASTY)
    cases = [
        ("printf %s $'a\\'\\t{{ x }}\\t\\{{ x }}'", f"a'\t{x}\t\\{x}"),
        ("cat <<< {{ x }}; cat <(printf %s '{{ x }}')", f"{x}\n{x}"),
        ('a=({{ [x, x] }}); printf %s "${a[{{ 1 }}]}" ${#a[@]}', f"{x}2"),
        ("[[ {{ x }} == {{ x }} && ( {{ 2 }} -gt 1 ) ]] && (( {{ 1 }} << 1 )); echo y", "y\n"),
        ('v=abc; printf %s "${v/b/{{ x }}}" ${v:{{ -1 }}}', f"a{x}cc"),
        ("((printf %s {{ x[:9] }}); printf .)", f"{x[:9]}."),
    ]
    check([(rendered(text, x=x), output) for text, output in cases], tmp_path, BASH)


def test_a_value_in_command_position_is_one_program_name(tmp_path):
    text = "{{ x }} 2>/dev/null || echo $?"
    values = ["touch canary", "A=b", "if", "$(touch canary)"]
    check([(rendered(text, x=x), "127\n") for x in values], tmp_path)


def test_an_empty_list_does_not_let_the_next_line_move_up(tmp_path):
    script = rendered("false && {{ [] }}\necho next").script
    assert all(run(shell, [script], tmp_path) == ["next\n"] for shell in SHELLS)


@slow
def test_values_are_not_exported_and_have_no_size_limit(tmp_path):
    x = "a 'b' $c\n" * 40_000
    text = "env | grep saage_1= || true; cat <<EOF\n{{ x }}\nEOF"
    check([(rendered(text, x=x), x + "\n")], tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "echo $(( {{ x }} ))",
        'echo "$(( 1 + ("{{ x }}") ))"',
        "cat <<EOF\n$(( ${u:-{{ x }}} ))\nEOF",
        "echo `echo $(({{ x }}))`",
        "(( {{ x }} ))",
        "for ((i = 0; i < {{ x }}; i++)); do :; done",
        "echo $[{{ x }}]",
        "echo ${v:{{ x }}}",
        "echo ${v[{{ x }}]}",
        "v[{{ x }}]=1",
        "[[ {{ x }} -eq 1 ]]",
        "if [[ -n a && 1 -lt '{{ x }}' ]]; then :; fi",
        "let v={{ x }}",
        "declare -i v={{ x }}",
    ],
)
@pytest.mark.parametrize("x", ["a[$(touch canary)]", "", 1.5, "010", "1\n", True, 2**63])
def test_arithmetic_takes_only_integers(text, x):
    with pytest.raises(StepError, match="needs an integer") as caught:
        rendered(text, x=x)
    assert caught.value.kind == "expression"


@pytest.mark.parametrize(
    ("text", "x", "message"),
    [
        ("echo {{ x }}", "a\0b", "NUL"),
        ("echo {{ x }}", ["a\0b"], "NUL"),
        ("echo {{ x | raw }} {{ 1 }}", "\0", "NUL"),
        ("echo {{ x }}", "\ud800", "Unicode"),
        ("cat <<E\n${v#{{ x }}}\nE", "*", "pattern"),
        ("cat <<{{ x }}\na\n", "E", "delimiter"),
        ("echo ${#{{ x }}}", "v", "name of a shell variable"),
        ("$(" * 2000 + "{{ x }}", "v", "nested too deeply"),
    ],
)
def test_what_cannot_be_passed_is_refused(text, x, message):
    with pytest.raises(StepError, match=message) as caught:
        rendered(text, x=x)
    assert caught.value.kind == "expression"


def test_validation_finds_a_place_that_no_value_could_stand_in():
    with pytest.raises(TemplateProblem, match="delimiter"):
        command_names("cat <<{{ x }}\n")
    assert command_names("echo ${#v} ${v:-{{ x }}}") == {"x"}


def test_the_shown_command_is_readable():
    text = '{{ python }} a.py --lr={{ lr }} {{ note }} "{{ note }}"'
    command = rendered(text, python="python3", lr=Spelled("1e-3"), note="a $b")
    assert command.shown == "python3 a.py --lr=1e-3 'a $b' \"a \\$b\""
    assert not command.unset


def test_an_undefined_name_is_reported():
    warnings = []
    command = render_command("ls {{ typo }}/ {{ typo }} {{ a | default(1) }}", {}, warnings.append)
    assert (command.shown, command.unset) == ("ls / '' 1", ("typo",))
    assert len(warnings) == 1 and "typo" in warnings[0]
    assert render_command("ls {{ typo | raw }}/", {}, warnings.append).unset


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pytest | tail", ["pytest"]),
        ("A=1 pytest 'x y' 2>&1|tee log", ["A=1 pytest 'x y' 2>&1"]),
        ("(a | b) && c &>/dev/null |& d |\n # why\n e | f", ["a", "c &>/dev/null", "d", "e"]),
        (
            "case a in a|b) c | d;; (e) f | g;; esac | h",
            ["c", "f", "case a in a|b) c | d;; (e) f | g;; esac"],
        ),
        ("if ! a | b; then c; fi | d", ["a", "if ! a | b; then c; fi"]),
        ("for x in do done; do a | b; done | c", ["a", "for x in do done; do a | b; done"]),
        ("for x do a | b; done", ["a"]),
        ("f() { a | b; }; function g { c | d; }; time { e; } | f", ["a", "c", "time { e; }"]),
        ("diff <(a | b) c | d; ((1 | 2)) | e", ["a", "diff <(a | b) c", "((1 | 2))"]),
        ('test "$(ls | wc -l)" -gt `a | b`', ["ls", "a"]),
        ("<<EOF cat | a\nb | c\nEOF", ["<<EOF cat"]),
        ("[[ a =~ a|b ]] || c", []),
        ("rm !(a|@(b|c)) *.+(d|e); case a in @(a|b)) ;; esac", []),
        ("a=(done\n fi x); if [[ x ]] then b | c; fi", ["b"]),
        ("grep 'a|b' \"c|d\" e\\|f >| out # a | b", []),
        ("if a | b; then", []),
    ],
)
def test_the_commands_that_write_into_a_pipe(text, expected):
    assert [text[start:end].rstrip() for start, end, _ in producers(text)] == expected
