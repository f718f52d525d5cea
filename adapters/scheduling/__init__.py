"""Who runs next: one policy for both engines, which keeps a long prompt from holding up everybody else.

The automatic pause is ten times what one more step costs, and cuts no chunk below 512 tokens. It is longer while many
short prompts wait. A prompt counts as alone again only after 10 s with no other request, since an agent is soon back
from its tool.

A long prompt passes one that has started only if it needs less than half of the time, and the KV cache has room for
both. A prompt that is passed keeps its cache and its LoRA's slot. Only the first 128 requests of the queue are
compared. On SGLang every rank has a scheduler, so the first sends each step's time to the others.
"""
