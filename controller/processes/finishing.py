"""Stop a deployment on the operator's cluster that has no controller, or whose controller did not live to finish."""

import os
import sys

from tidegate.controller.cluster import connection
from tidegate.controller.errors import Refusal, TidegateError
from tidegate.workers.runtimes.process import await_end

EXIT_TIMEOUT_S = 600


def stop_without_controller(name: str, no_answer: str) -> None:
    """With no RAY_ADDRESS, as when Ray is gone for good, only this machine's part of it can be stopped."""
    if address := os.environ.get("RAY_ADDRESS"):
        with connection.connected(address):
            from tidegate.controller.cluster.reservation import Reservation

            if not Reservation(name).take_down():
                raise Refusal(f"there is no deployment named {name} on this cluster")
        return

    from tidegate.workers.agent import detached

    if not (agents := detached.of_deployment(name)):
        raise Refusal(no_answer, f"This machine has no agent of {name}. To look for it on a cluster, set RAY_ADDRESS.")
    for agent in agents:
        agent.terminate()
    await_end(agents, EXIT_TIMEOUT_S)


def finish(name: str) -> None:
    with connection.connected(os.environ["RAY_ADDRESS"]):
        from tidegate.controller.cluster.reservation import Reservation, claim

        with claim(name):  # or it has a new controller, and is not ours to end
            Reservation(name).take_down()


if __name__ == "__main__":
    try:
        finish(sys.argv[1])
    except TidegateError as error:
        sys.exit(f"error: {error}")
