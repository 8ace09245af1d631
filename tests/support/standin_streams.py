"""The events in which each protocol streams a reply."""

import json
import uuid


def _halves(text):
    middle = len(text) // 2
    return [half for half in (text[:middle], text[middle:]) if half]


def _calls(say):
    for name, arguments, *given in say.calls:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield (given[0] if given else f"call_{uuid.uuid4().hex[:12]}"), name, text


def messages(say, usage, signature):
    total, output, read, written = usage
    counts = {
        "input_tokens": total - read - written,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": 1,
    }
    yield {
        "type": "message_start",
        "message": {"role": "assistant", "content": [], "usage": counts},
    }
    yield {"type": "ping"}
    blocks = []
    if say.thinking:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(say.thinking)]
        deltas.append({"type": "signature_delta", "signature": signature})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if say.text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(say.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call_id, name, text in _calls(say):
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(text)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    end = "tool_use" if say.calls else "end_turn"
    stop = {"end": end, "truncated": "max_tokens", "refused": "refusal"}.get(say.stop, say.stop)
    counts = {"output_tokens": output, "input_tokens": None}
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": counts}
    yield {"type": "message_stop"}


def responses(say, usage, signature):
    total, output, read, written = usage
    yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    items = []
    if say.thinking:
        summary = [{"type": "summary_text", "text": say.thinking}]
        items.append({"type": "reasoning", "summary": summary, "encrypted_content": signature})
    if say.text:
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        phase = "commentary" if say.calls else "final_answer"
        items.append({"type": "message", "role": "assistant", "content": content, "phase": phase})
    for call_id, name, text in _calls(say):
        items.append({"type": "function_call", "call_id": call_id, "name": name, "arguments": text})
    for index, item in enumerate(items):
        item["id"] = f"{item['type']}_{uuid.uuid4().hex[:12]}"
        begun = {"type": item["type"], "id": item["id"]}
        yield {"type": "response.output_item.added", "output_index": index, "item": begun}
        for half in _halves(say.text if item["type"] == "message" else ""):
            yield {"type": "response.output_text.delta", "output_index": index, "delta": half}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    status = "completed" if say.stop == "end" else "incomplete"
    reason = {"truncated": "max_output_tokens", "refused": "content_filter"}.get(say.stop, say.stop)
    cached = {"cached_tokens": read, "cache_write_tokens": written}
    response = {
        "status": status,
        "output": [{k: v for k, v in item.items() if k != "encrypted_content"} for item in items],
        "incomplete_details": None if status == "completed" else {"reason": reason},
        "usage": {"input_tokens": total, "output_tokens": output, "input_tokens_details": cached},
    }
    yield {"type": f"response.{status}", "response": response}


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chat(say, usage, signature):
    total, output, read, written = usage
    yield chunk(role="assistant", content="")
    if say.thinking:
        detail = {"type": "reasoning.text", "index": 0}
        for half in _halves(say.thinking):
            yield chunk(reasoning=half, reasoning_details=[{**detail, "text": half}])
        yield chunk(reasoning_details=[{**detail, "signature": signature}])
    for half in _halves(say.text):
        yield chunk(content=half)
    for index, (call_id, name, text) in enumerate(_calls(say)):
        function = {"name": name, "arguments": ""}
        yield chunk(tool_calls=[{"index": index, "id": call_id, "function": function}])
        for half in _halves(text):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
    end = "tool_calls" if say.calls else "stop"
    stops = {"end": end, "truncated": "length", "refused": "content_filter"}
    yield chunk(stops.get(say.stop, say.stop))
    cached = {"cached_tokens": read, "cache_write_tokens": written}
    counts = {"prompt_tokens": total, "completion_tokens": output, "prompt_tokens_details": cached}
    yield {"choices": [], "usage": counts}
    yield "data: [DONE]\n\n"


STREAMS = {"messages": messages, "responses": responses, "chat": chat}
