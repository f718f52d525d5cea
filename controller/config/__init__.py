"""The config: its schema, units and files, and the checks of its model and layout."""

DEFAULT_ADMIN_ADDRESS = "127.0.0.1:50051"
