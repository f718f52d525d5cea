"""From what the ranks measure to one KV size, context and chunk. All of it is pure but `reports`.

When nothing fits, estimates give way first, since the boot measures those. A small step can take more than a full
chunk, because attention splits it over the GPU: 1,000 tokens take 3.8 GiB on GLM-5.2. The budget keeps memory for such
a step if it can. Otherwise the step is cut, which works on vLLM for text models that are not hybrids.

An `auto` context lowers the chunk only if it would otherwise be under 16 chunks. SGLang needs three pages beyond a
request, so its context can be that much shorter than the cache. After warm-up, a cache that can be resized makes up any
difference. Otherwise that comes from the margin, the chunk or an `auto` context, and never from the floor.
"""
