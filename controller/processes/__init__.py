"""The processes behind `tidegate serve`. `agent`, `controller` and `finishing` run as programs."""
