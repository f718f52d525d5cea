"""`tidegate serve --hosts`.

`launching`, and then `following`, run where the command was typed. `survey`, `unpacking`, `attending` and `agent` run
on the hosts. The first two find only Python there, and the last two stay for as long as it serves, so all four import
little.
"""
