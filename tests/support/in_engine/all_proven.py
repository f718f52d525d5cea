"""An adapter for `tidegate.adapters.keeping.proven`. It lets a test try any launch, and logs its traits."""

import sys


def install(module):
    def problem(traits, on_disk):
        print("traits:", list(traits), "on disk" if on_disk else "kept", file=sys.stderr, flush=True)
        return ""

    module.problem = problem
