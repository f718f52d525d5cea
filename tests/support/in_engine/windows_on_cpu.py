"""An adapter for SGLang's plain-torch attention, which reads a window's pool by the slots of the full one."""


def install(module):
    def translating(attend):
        def translated(self, query, output, keys, values, table, *args, **kwargs):
            if kwargs.get("sliding_window_size"):
                table = self.token_to_kv_pool.full_to_swa_index_mapping[table.long()]
            return attend(self, query, output, keys, values, table, *args, **kwargs)

        return translated

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(module.TorchNativeAttnBackend, name, translating(getattr(module.TorchNativeAttnBackend, name)))
