"""The controller: config, placement, the KV agreement, tuning, metrics, the admin API and the command line.

Internal, but for the generated stubs in `tidegate.controller.admin`.
"""
