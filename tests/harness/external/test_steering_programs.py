"""`saage say` to agent programs."""

from support.marks import slow
from support.project import finish, wait_until
from support.steps import agent, save

from saage import api


def say_once_it_works(project, *steps):
    engine = project.spawn(*save(project, *steps).run_args())
    wait_until((project.folder / "begun").exists)
    api.say("r", "Use tabs.")
    return engine


def test_it_is_stopped_between_calls_and_goes_on_in_its_session(project, fakes):
    fakes.plan([{"run": "touch begun"}, {"hold": "never"}], ["Done."], ["More."])
    steps = agent(uses="claude"), agent("b", "Go on.", uses="claude", continues="a")
    assert finish(say_once_it_works(project, *steps)).shared["results"]["a"] == "Done."
    assert [start["prompt"].count("Use tabs.") for start in fakes.starts] == [0, 1, 0]
    assert "--resume=s1" in fakes.starts[1]["argv"]
    assert "Use tabs." in project.saage("report", "r", "--format", "markdown").stdout


@slow
def test_one_that_cannot_resume_gets_it_before_it_can_finish(project, fakes):
    fakes.plan([{"run": "touch begun"}, {"hold": "go"}, "First."], ["Second."])
    engine = say_once_it_works(project, agent(uses={"acp": ["fake-acp"]}))
    wait_until(lambda: any(record.get("kind") == "said" for record in project.ledger()))
    project.write("go", "")
    assert finish(engine).shared["results"]["a"] == "Second."
    assert "First." in project.saage("logs", "r").stdout
    assert "Work." in fakes.starts[1]["prompt"] and "Use tabs." in fakes.starts[1]["prompt"]
