"""Stands in for `claude`, `codex` or an ACP program, printing what the real ones were seen to.

`python agent_programs_fake.py NAME FOLDER ARGUMENT...`. Each start takes the next list of actions
from FOLDER/plan.json, and adds its arguments, prompt and environment to FOLDER/starts.jsonl.
An action is `{"run": COMMAND}`, `{"say": TEXT}`, `{"fail": MESSAGE}`, `{"hold": FILE}` (wait for
it) or `{"die": STATUS}`. With `"ask": true`, the ACP program asks before it runs a command.
Each model call takes 100 tokens in and 10 out.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

NAME, FOLDER, ARGV = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
CALL_USD = 0.00075  # as listed for the model below


def emit(**event):
    print(json.dumps(event), flush=True)


def actions(prompt):
    with (FOLDER / "starts.jsonl").open("a+") as file:
        file.seek(0)
        number = len(file.readlines())
        start = {"argv": ARGV, "prompt": prompt, "env": dict(os.environ), "pid": os.getpid()}
        print(json.dumps(start), file=file)
    for index, action in enumerate(json.loads((FOLDER / "plan.json").read_text())[number]):
        while "hold" in action and not os.path.exists(action["hold"]):
            time.sleep(0.01)
        if "die" in action:
            sys.exit(print("out of memory", file=sys.stderr) or action["die"])
        if "hold" not in action:
            yield f"call_{number}_{index}", action


def model_calls(more=0):
    """In the session, which lasts from one start to the next."""
    with (FOLDER / "calls").open("a") as file:
        file.write("." * more)
        return file.tell()


def run(command):
    ran = subprocess.run(command, shell=True, capture_output=True, text=True)
    return ran.returncode, ran.stdout


def claude():
    options = dict(word[2:].split("=", 1) for word in ARGV if "=" in word)
    result = {"subtype": "success", "is_error": False, "permission_denials": []}
    before = model_calls()
    planned = actions(json.loads(sys.stdin.read())["message"]["content"])
    model = options.get("model", "claude-opus-4-8")
    emit(type="system", subtype="init", session_id="s1", model=model, mcp_servers=[])
    for call, action in planned:
        if "fail" in action:
            result |= {"is_error": True, "result": action["fail"]}
            break
        block = {"type": "text", "text": action.get("say")}
        if "run" in action:
            block = {"type": "tool_use", "id": call, "name": "Bash"}
            block["input"] = {"command": action["run"]}
        usage = {"input_tokens": 100, "output_tokens": 1}
        emit(type="stream_event", event={"type": "message_start", "message": {"usage": usage}})
        emit(type="assistant", message={"content": [block], "usage": usage})
        emit(type="stream_event", event={"type": "message_delta", "usage": {"output_tokens": 10}})
        emit(type="stream_event", event={"type": "message_stop"})
        model_calls(1)
        result |= {"result": action.get("say"), **action.get("result", {})}
        if "run" in action:
            denial = _hook(options["settings"], block)
            code, text = (1, denial) if denial else run(action["run"])
            told = {"type": "tool_result", "tool_use_id": call, "content": text}
            emit(type="user", message={"content": [told | {"is_error": bool(code)}]})
            result["permission_denials"] += [{"tool_use_id": call}] * bool(denial)
    calls = model_calls() - before
    usage = {"input_tokens": 100 * calls, "output_tokens": 10 * calls}
    emit(type="result", total_cost_usd=CALL_USD * model_calls(), usage=usage, **result)
    sys.exit(result["is_error"])


def _hook(settings, block):
    """Run only where the test has a rule for it to find, since it costs a start of Python."""
    if "forbidden" not in block["input"]["command"]:
        return None
    command = json.loads(Path(settings).read_text())["hooks"]["PreToolUse"][0]["hooks"][0]
    call = json.dumps({"tool_name": "Bash", "tool_input": block["input"]})
    said = subprocess.check_output(command["command"], shell=True, input=call, text=True)
    return json.loads(said)["hookSpecificOutput"]["permissionDecisionReason"]


def codex():
    emit(type="thread.started", thread_id="t1")
    emit(type="item.completed", item={"id": "item_0", "type": "error", "message": "A warning."})
    for call, action in actions(sys.stdin.read()):
        if "fail" in action:
            emit(type="turn.failed", error={"message": action["fail"]})
            sys.exit(1)
        model_calls(1)
        if "say" in action:
            item = {"id": call, "type": "agent_message", "text": action["say"]}
        else:
            line = "/bin/bash -c '{}'".format(action["run"].replace("'", "'\\''"))
            item = {"id": call, "type": "command_execution", "command": line}
            emit(type="item.started", item=item)
            item["exit_code"], item["aggregated_output"] = run(action["run"])
        emit(type="item.completed", item=item)
    usage = {"input_tokens": 100 * model_calls(), "output_tokens": 10 * model_calls()}
    emit(type="turn.completed", usage=usage)


def acp():
    """It cannot load a session."""
    answers = {"initialize": {"protocolVersion": 1}, "session/new": {"sessionId": "a1"}}
    for request in map(json.loads, sys.stdin):
        answer = {"result": answers.get(request["method"])}
        if request["method"] == "session/prompt":
            answer = _acp_turn(request["params"]["prompt"][0]["text"])
        emit(jsonrpc="2.0", id=request["id"], **answer)


def _acp_turn(prompt):
    def update(sort, **fields):
        params = {"sessionId": "a1", "update": {"sessionUpdate": sort, **fields}}
        emit(jsonrpc="2.0", method="session/update", params=params)

    for call, action in actions(prompt):
        if "fail" in action:
            return {"error": {"code": -32603, "message": action["fail"]}}
        for letter in action.get("say", ""):
            update("agent_message_chunk", content={"type": "text", "text": letter})
        if "run" in action:
            update("tool_call", toolCallId=call, title="bash", kind="execute", status="pending")
            given = {"command": action["run"]}
            update("tool_call_update", toolCallId=call, status="in_progress", rawInput=given)
            if ("forbidden" in action["run"] or action.get("ask")) and not _is_permitted(call):
                update("tool_call_update", toolCallId=call, status="failed")
                continue
            content = [
                {"type": "content", "content": {"type": "text", "text": run(action["run"])[1]}}
            ]
            update("tool_call_update", toolCallId=call, status="completed", content=content)
    return {"result": {"stopReason": "end_turn"}}


def _is_permitted(call):
    options = [{"optionId": k, "name": k, "kind": k} for k in ("allow_once", "reject_once")]
    params = {"sessionId": "a1", "toolCall": {"toolCallId": call}, "options": options}
    emit(jsonrpc="2.0", id=call, method="session/request_permission", params=params)
    return json.loads(sys.stdin.readline())["result"]["outcome"]["optionId"] == "allow_once"


{"claude": claude, "codex": codex, "acp": acp}[NAME]()
