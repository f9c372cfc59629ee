"""A stand-in for `mage-jax`, which notes how it was started and waits to be told its fate."""

import json
import os
import signal
import sys
import time
from pathlib import Path


def main(arguments):
    flags = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    workdir, host = Path(flags["--workdir"]), flags.get("--host-id", "0")

    if arguments[0] == "doctor":
        with (workdir / "doctors.jsonl").open("a") as file:
            file.write(json.dumps(arguments) + "\n")
        if (workdir / "sick").exists():
            sys.exit("These checks failed: kernels.")
        return 0

    def checkpoint(*_):
        time.sleep(0.1)
        (workdir / f"checkpoint-{host}").touch()
        sys.exit(143)

    signal.signal(signal.SIGTERM, checkpoint)
    print(f"host {host} is training")
    token = os.environ.get("HF_TOKEN_PATH")
    start = {
        "arguments": arguments,
        "folder": str(Path.cwd()),
        "pid": os.getpid(),
        "token": token and Path(token).read_text().strip(),
        "wandb": {name: value for name, value in os.environ.items() if name.startswith("WANDB_")},
    }
    with (workdir / "starts.jsonl").open("a") as file:
        file.write(json.dumps(start) + "\n")

    order = workdir / f"exit-{host}"
    for _ in range(6000):
        if order.is_symlink():
            code = order.resolve().name  # A link, which appears with its content at once.
            order.unlink()
            print(f"host {host} exits with {code}", file=sys.stderr)
            return int(code)
        time.sleep(0.02)
    return 99


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
