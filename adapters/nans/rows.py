"""Find NaN in a step's logits. The results stay on the device, so nothing here waits for it."""

from typing import Any


def with_nan(logits: Any) -> Any:
    """Return a flag for each row. A maximum passes NaN on, and reads the logits only once."""
    return logits.amax(dim=-1).isnan()


def by_request(row_has_nan: Any, first_rows: Any, token_counts: Any) -> Any:
    """Return a flag for each request of a step that verifies drafts, where each token comes from a row of its own.

    The rows after a rejected draft give no token, and may be padding with any content, so they do not count.
    """
    import torch

    before_row = torch.nn.functional.pad(row_has_nan.cumsum(0), (1, 0))
    ends = (first_rows + token_counts).clamp(max=len(row_has_nan))
    return before_row[ends] > before_row[first_rows.minimum(ends)]
