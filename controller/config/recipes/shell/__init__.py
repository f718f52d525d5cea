"""Work out which commands a Bash script would run, and with which words."""
