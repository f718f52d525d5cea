"""The gRPC admin API. `admin_pb2` and `admin_pb2_grpc` are public; `make proto` generates them from `admin.proto`."""

import os

# Read when gRPC is imported. The controller forks only to start Ray, and gRPC's fork handlers can break such a child.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
