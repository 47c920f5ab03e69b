"""The engine process: `python -m workers.replica.process FD`, where FD is a socket to its consumer."""

import logging
import os
import pkgutil
import signal
import sys
from multiprocessing.connection import Connection

from typing_extensions import get_protocol_members

from orchestrator.errors import RegattaError, StartupError
from orchestrator.imports import importing
from orchestrator.logs import configure_logging
from workers.engine import EngineProtocol
from workers.replica.lease import LeaseKeeper
from workers.replica.loop import EngineLoop
from workers.replica.messages import Limits, Startup
from workers.replica.source import open_source

logger = logging.getLogger("workers.engine")


def _serve(startup: Startup, lease: LeaseKeeper) -> None:
    with importing(freeze=True):
        engine_class = pkgutil.resolve_name(startup.worker.engine)
    # This must follow the engine's import, because Paddle installs a SIGTERM handler of its own.
    signal.signal(signal.SIGTERM, lambda *_: lease.exit_process())
    source = open_source(startup.connection, lease.fleet, lease.await_state())
    engine: EngineProtocol = engine_class(startup.engine, source.base)
    if missing := sorted(get_protocol_members(EngineProtocol) - {"patch", *dir(engine)}):
        raise StartupError(f"--engine {startup.worker.engine} lacks {', '.join(missing)} of EngineProtocol")
    model, has_tokenizer = source.architecture, (source.base / "tokenizer.json").exists()
    limits = Limits(model.vocab_size, engine.max_model_len, has_tokenizer, engine.dtype, model.expert_shape)
    lease.send_to_consumer(limits)
    EngineLoop(engine, source, lease).run()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the consumer too, which then disconnects.
    configure_logging("engine")
    pipe: Connection = Connection(int(sys.argv[1]))
    try:
        startup = pipe.recv()
    except (EOFError, ConnectionError):
        return  # The consumer has gone.
    lease = LeaseKeeper(startup, pipe)
    try:
        _serve(startup, lease)
    except RegattaError as error:
        lease.send_to_consumer(StartupError(str(error)))
    except Exception:
        logger.exception("the engine failed")
    finally:
        os._exit(1)  # A plain exit would wait for a thread that is loading weights.


if __name__ == "__main__":
    main()
