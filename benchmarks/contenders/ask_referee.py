"""Has search.py's referee edit or score a program: saage's commands, and OpenEvolve's evaluator."""

import os
import socket
import sys


def ask(path, file):
    with open(file, "rb") as program:
        body = program.read()
    with socket.socket() as referee:  # urllib would take longer to import than saage to do a step
        referee.connect(("127.0.0.1", int(os.environ["REFEREE_PORT"])))
        head = f"POST /{path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        referee.sendall(head.encode() + body)
        return referee.makefile("rb").read().partition(b"\r\n\r\n")[2].decode()


def evaluate(program_path):
    return {"combined_score": float(ask("evaluate/1", program_path))}


if __name__ == "__main__":
    print(ask(*sys.argv[1:]) or sys.exit("the budget is spent"), end="")
