import os

from hypothesis import settings

os.environ["DOCKER_HOST"] = f"unix://{os.devnull}/no-daemon"  # no test may reach this machine's own Docker

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")
