"""Batched ridge regression, with the penalty selected by generalized cross-validation (GCV)."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from mapsim.lm.inference.matmul import batch_matmul, matmul

from . import RIDGE_PENALTIES

# Tensor elements per chunk: few enough for a CPU's cache, or enough to saturate a GPU.
CPU_CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS = 2**22, 2**28
GRAM_BLOCK_ROWS = 80
GPU_STREAM_COUNT = 7
# A map fitted on fewer rows predicts NaN.
MIN_ROWS = 3
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class RidgeMaps:
    """A batch of affine maps, each `y_mean + (x - x_mean) @ encoder.T @ decoder`."""

    x_mean: Tensor
    """Shape (maps, 1, hidden_size), in float64."""
    y_mean: Tensor
    """Shape (maps, 1, hidden_size), in float64."""
    encoder: Tensor
    """Shape (maps, rank, hidden_size), in float32, where rank = min(rows, hidden_size)."""
    decoder: Tensor
    """Shape (maps, rank, hidden_size), in float32."""
    penalty: Tensor
    """The selected ridge penalty λ, with shape (maps,)."""
    dof: Tensor
    """The effective degrees of freedom Σ w / (w + λ) over eigenvalues w, with shape (maps,)."""

    def predict(self, x: Tensor) -> Tensor:
        """Return float64 predictions of shape (maps, rows, hidden_size).

        `x` has that shape, or (rows, hidden_size) to give every map the same inputs.
        """
        return self.y_mean + batch_matmul(self.encode(x - self.x_mean), self.decoder)

    def encode(self, centered_x: Tensor) -> Tensor:
        """Project centered inputs onto the encoder, giving (maps, rows, rank) in float32."""
        if centered_x.ndim == 3:
            return batch_matmul(centered_x.float(), self.encoder.mT)
        codes = matmul(centered_x.float(), self.encoder.flatten(0, 1).T)
        return codes.unflatten(1, self.encoder.shape[:2]).transpose(0, 1)


def fit_maps(
    x: Tensor,
    y: Tensor,
    valid: Tensor,
    gcv_counts_intercept: bool = True,
    train_rows: Tensor | slice = ALL_ROWS,
) -> RidgeMaps:
    """Fit one map per leading index, from standardized inputs to centered targets.

    Args:
        x: Inputs of shape (maps, rows, hidden_size).
        y: Targets of the same shape.
        valid: A boolean mask of shape (maps, rows). False rows are ignored.
        gcv_counts_intercept: Count the intercept as a degree of freedom. If false, GCV always
            selects the smallest penalty when rows < hidden_size.
        train_rows: The indices of the rows to fit on. Indexing per chunk avoids a full copy.
    """
    fields: list[Tensor] = []
    for chunk in make_chunk_slices(len(x), x[0].numel() + y[0].numel(), x.device):
        chunk_maps = _fit_chunk(
            x[chunk, train_rows],
            y[chunk, train_rows],
            valid[chunk, train_rows],
            gcv_counts_intercept,
        )
        chunk_fields = list(vars(chunk_maps).values())
        fields = fields or [field.new_empty(len(x), *field.shape[1:]) for field in chunk_fields]
        for output, field in zip(fields, chunk_fields, strict=True):
            output[chunk] = field
    return RidgeMaps(*fields)


def make_chunk_slices(item_count: int, elements_per_item: int, device: torch.device) -> list[slice]:
    """Split `range(item_count)` into slices that fit the device's chunk size."""
    chunk_elements = CPU_CHUNK_ELEMENTS if device.type == "cpu" else GPU_CHUNK_ELEMENTS
    chunk_size = max(1, chunk_elements // elements_per_item)
    return [slice(start, start + chunk_size) for start in range(0, item_count, chunk_size)]


def center_rows(states: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centered rows, with invalid rows zeroed, and the valid rows' mean, in float64.

    `states` has shape (..., rows, hidden_size), and `valid` has shape (..., rows).
    """
    rows, invalid = states.to(torch.float64, copy=True), (~valid).nonzero(as_tuple=True)
    rows[invalid] = 0
    mean = rows.sum(-2, keepdim=True) / valid.sum(-1).clamp(min=1)[..., None, None]
    rows.sub_(mean)[invalid] = 0
    return rows, mean


def _fit_chunk(x: Tensor, y: Tensor, valid: Tensor, gcv_counts_intercept: bool) -> RidgeMaps:
    """Fit by eigendecomposition of the smaller Gram matrix: rows × rows, or features × features."""
    row_counts = valid.sum(1, keepdim=True)
    standardized, x_mean = center_rows(x, valid)
    y, y_mean = center_rows(y, valid)
    variance = standardized.square().sum(1, keepdim=True) / row_counts.clamp(min=1)[..., None]
    scale = 1 / (variance.sqrt() + 1e-9)
    standardized *= scale

    use_dual = x.shape[1] < x.shape[2]
    eigenvalues, eigenvectors = _decompose_grams(
        _compute_lower_gram(standardized if use_dual else standardized.mT)
    )
    # Zero the eigenvalues of the constant direction and the masked rows, which are rounding noise.
    eigenvalues = eigenvalues * (eigenvalues > eigenvalues[:, -1:] * 1e-13)
    # The targets' sum of squares along each eigenvector, and outside their span.
    if use_dual:
        projected = batch_matmul(eigenvectors.mT.float(), y.float())
        component_squares = torch.linalg.vector_norm(projected, dim=2).double().square()
        orthogonal_squares = y.new_zeros(len(y))
    else:
        projected = eigenvectors.mT @ (standardized.mT @ y)
        component_squares = torch.where(eigenvalues > 0, projected.square().sum(2) / eigenvalues, 0)
        orthogonal_squares = (y.square().sum((1, 2)) - component_squares.sum(1)).clamp(min=0)

    penalties = eigenvalues.new_tensor(RIDGE_PENALTIES)
    shrinkage = eigenvalues[:, None] / (eigenvalues[:, None] + penalties[:, None])
    rss = ((1 - shrinkage).square() * component_squares[:, None]).sum(2)
    rss += orthogonal_squares[:, None]
    dof = shrinkage.sum(2)
    gcv_scores = rss / (row_counts - int(gcv_counts_intercept) - dof).square()
    best_index = gcv_scores.argmin(1, keepdim=True)
    inverse_eigenvalues = (eigenvalues > 0) / (eigenvalues + penalties[best_index])
    if use_dual:
        encoder = standardized
        decoder = batch_matmul((eigenvectors * inverse_eigenvalues[:, None]).float(), projected)
    else:
        encoder, decoder = eigenvectors.mT, (inverse_eigenvalues[..., None] * projected).float()
    encoder = encoder.mul_(scale).float()
    y_mean = torch.where(row_counts[..., None] < MIN_ROWS, torch.nan, y_mean)
    return RidgeMaps(
        x_mean,
        y_mean,
        encoder,
        decoder,
        penalties[best_index[:, 0]],
        dof.gather(1, best_index)[:, 0],
    )


def _compute_lower_gram(rows: Tensor) -> Tensor:
    """Return the lower block triangle of rows @ rowsᵀ, which is all that `eigh` reads."""
    row_count = rows.shape[1]
    gram = rows.new_zeros(len(rows), row_count, row_count)
    block_rows = GRAM_BLOCK_ROWS if rows.is_cpu else row_count
    for start in range(0, row_count, block_rows):
        stop = start + block_rows
        gram[:, start:stop, :stop] = rows[:, start:stop] @ rows[:, :stop].mT
    return gram


def _decompose_grams(grams: Tensor) -> tuple[Tensor, Tensor]:
    """Run a batched `eigh`. On a GPU it uses several streams, since each matrix is small."""
    if grams.is_cpu:
        return torch.linalg.eigh(grams)

    def run_on_new_stream(gram_chunk: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.stream(stream := torch.cuda.Stream(grams.device)):
            decomposition = torch.linalg.eigh(gram_chunk)
        stream.synchronize()
        return decomposition

    torch.linalg.eigh(grams[0, :1, :1])  # Initialize the solver on one thread.
    torch.cuda.synchronize(grams.device)
    with ThreadPoolExecutor(GPU_STREAM_COUNT) as threads:
        eigenvalues, eigenvectors = zip(
            *threads.map(run_on_new_stream, grams.chunk(GPU_STREAM_COUNT)), strict=True
        )
    return torch.cat(eigenvalues), torch.cat(eigenvectors)
