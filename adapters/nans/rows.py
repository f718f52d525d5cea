"""Find NaN in a step's rows. The results stay on the device, so nothing here waits for it.

A prompt's logits need not show NaN in an earlier token, which sparse attention may pass over. So every token of a
prompt is checked in the step that writes it to the cache.
"""

from typing import Any

COLUMNS_READ = 32


def with_nan(rows: Any) -> Any:
    """Return a flag for each row. A maximum passes NaN on, and reads the rows only once."""
    return rows.amax(dim=-1).isnan()


def all_nan(hidden_states: Any) -> Any:
    """Return a flag for each token. The last norm spreads NaN over its whole row, which stray bytes hardly ever do."""
    return hidden_states[:, :COLUMNS_READ].isnan().all(dim=-1)


def by_request(row_has_nan: Any, first_rows: Any, row_counts: Any) -> Any:
    """Return a flag for each request, from so many of its first rows.

    The rows after a rejected draft give no token, and may be padding with any content, so they must not count.
    """
    import torch

    before_row = torch.nn.functional.pad(row_has_nan.cumsum(0), (1, 0))
    ends = (first_rows + row_counts).clamp(max=len(row_has_nan))
    return before_row[ends] > before_row[first_rows.minimum(ends)]
