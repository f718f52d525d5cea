"""Finish a stop that the controller did not live to finish."""

import os
import shutil
import sys

from tidegate.controller.cluster import connection
from tidegate.controller.errors import TidegateError


def main(name: str, folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with connection.connected(os.environ["RAY_ADDRESS"]):
        from tidegate.controller.cluster.reservation import Reservation, claim

        with claim(name):  # or it has a new controller, and is not ours to end
            if reservation := Reservation.find(name):
                reservation.drain(hurry=lambda: False)
                reservation.remove()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except TidegateError as error:
        sys.exit(f"error: {error}")
