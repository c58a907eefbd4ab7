from tests.compositions import composition, ort


@composition
def TorchEmbedding(weight, indices, padding_idx, scale_grad_by_freq):
    return ort.Gather(weight, indices)
