import pytest
from support.steps import failure, save, sh, step

from saage.harness.policy import file_changer


@pytest.mark.parametrize(
    ("run", "env"),
    [
        ("rm -r ./out/{{ name }}", {}),
        ("ls {{ name }}/bin", {}),
        ('ls "out/"{{ name | lower }}', {}),
        ("ls '{{ name }}'*", {}),
        ("ls out/{{ name | raw }}", {}),
        ("ls ?{{ name.key }}", {}),
        ("ls {{ name }}[0-9]", {}),
        ("ls {{ 'out/' ~ name }}", {}),
        ("ls {{ ['out', name] | join('/') }}", {}),
        ("ls {{ folder }}{{ name }}", {}),
        ("{% set n = name %}ls out/{{ n }}", {}),
        ("cd out; cd {{ name }} && rm *", {}),
        ("rm -r out/{% if name %}{{ name }}{% endif %}", {}),
        ('rm -r "out/$N"', {"N": "{{ name }}"}),
        ("sh clean.sh", {"TARGET": "out/{{ name }}"}),
    ],
)
def test_the_step_fails_before_it_runs(project, run, env):
    project.write("out/kept", "kept")
    command = sh("c", f"touch ran; {run}", env=env)
    outcome = save(project, command, shared={"folder": "out/"}).run(code=1)
    assert failure(outcome) == ("expression", "c")
    assert outcome.error["message"].startswith("'name")
    assert project.read("out/kept") == "kept" and not (project.folder / "ran").exists()


@pytest.mark.parametrize(
    ("run", "said"),
    [
        ("echo a/b {{ name }} rm", "a/b  rm\n"),
        ('echo "[{{ name }}]"', "[]\n"),
        ("[ {{ name }} = '' ] && echo empty", "empty\n"),
        ("echo out/{{ name | default('') }}; rm -f none", "out/\n"),
        ("echo out/{{ name if name is defined }}", "out/\n"),
    ],
)
def test_elsewhere_it_is_empty(project, run, said):
    assert save(project, sh("c", run)).run().shared["results"]["c"]["stdout"] == said


def test_the_advice_works(project):
    command = sh("c", "rm -r out/{{ name }}", when="name is defined")
    assert save(project, command, inputs={"name": {}}).run().json["status"] == "completed"


CHANGES = """
    mv a b | /bin/cp a b | rsync -a a b | ln -s a b | install a b | find . -delete | git -C r clean -f
    find . -exec shred {} + | ls; xargs rm < list | sh -c 'rmdir a' | timeout 5 scp a h: | ssh h rm a
    aws --profile p s3 sync a b | gsutil -m rm a | gcloud storage cp a b | rclone purge a | sudo rm a
    hdfs dfs -rm a | docker cp a b | python -c 'import shutil; shutil.rmtree(d)' | x=$(unlink a)
"""
OTHERS = """
    echo rm a | git commit -m 'rm a' | pip install a | aws s3 ls | docker run --rm a | grep -r mv .
"""


def test_which_commands_delete_move_or_copy():
    def lines(text):
        return text.strip().replace("\n", "|").split("|")

    assert [line for line in lines(CHANGES) if not file_changer(line)] == []
    assert [line for line in lines(OTHERS) if file_changer(line)] == []


@pytest.mark.parametrize(("passed", "at"), [("{{ name }}", "sub/clean"), ("a/{{ name }}", "sub")])
def test_a_sub_flow_is_no_way_round(project, passed, at):
    project.write("out/a/kept", "")
    inputs = {"name": {"type": "string"}}
    save(project, sh("clean", "rm -r out/{{ name }}"), file="sub.yaml", inputs=inputs)
    save(project, step("flow", "sub", flow="sub.yaml", with_={"name": passed}), inputs=inputs)
    assert failure(project.run(code=1)) == ("expression", at)
    assert (project.folder / "out/a/kept").exists()


@pytest.mark.parametrize(
    ("run", "env"),
    [('sh clean.sh "out/$N"', {"N": "{{ name }}"}), ("d={{ name }}; sh clean.sh out/${d}", {})],
)
def test_a_shell_variable_is_no_way_round(project, run, env):
    project.write("clean.sh", "touch ran")
    save(project, sh("c", run, env=env), inputs={"name": {"type": "string"}})
    assert failure(project.run(code=1)) == ("expression", "c")
    assert not (project.folder / "ran").exists()
