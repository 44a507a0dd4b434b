"""Guesses inputs that a model of transformers takes, from its config and its signature."""

import inspect
import itertools

import torch

BATCH = 3
MASKS = ("attention_mask", "input_features_mask", "padding_mask")


def _field(config, *names, default=None):
    parts = ("vision_config", "encoder_config", "audio_config", "encoder", "text_config")
    for part, name in itertools.product([*(vars(config).get(x) for x in parts), config], names):
        if isinstance(value := getattr(part, name, None), int | list | tuple):
            return value if isinstance(value, int) else value[-1]
    return default


def _padding(length):
    return (torch.arange(length) < torch.tensor([[1.0], [0.7], [0.4]]) * length).long()


def _texts(config, parameters):
    for length in (24, 16) if "input_ids" in parameters else ():
        tokens = torch.randint(
            5, min(_field(config, "vocab_size", default=99), 99), (BATCH, length)
        )
        text = {"input_ids": tokens, "attention_mask": _padding(length)}
        yield text
        corners = torch.randint(100, (BATCH, length, 1))
        extras = {"bbox": corners + torch.tensor([0, 0, 9, 9]), "qformer_input_ids": tokens}
        if extras := {name: x for name, x in extras.items() if name in parameters}:
            yield text | extras


def _patches(config, parameters, name, columns):
    """Images that come cut into patches already."""
    if grid := next((x for x in parameters if x.endswith("grid_thw")), None):
        sizes = {grid: torch.tensor([[1, 12, 24], [1, 6, 6]])}
        for frames in (_field(config, "temporal_patch_size", "patch_temporal", default=1), 1):
            yield sizes | {name: torch.randn(324, frames * columns.numel())}
        yield sizes | {name: torch.randn(324, *columns)}
    patches = torch.randn(BATCH, 36, columns.numel())
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
    if "spatial_shapes" in parameters:
        shapes = torch.tensor([[6, 6], [5, 5], [3, 5]])
        seen = (torch.arange(36) < shapes.prod(-1, keepdim=True)).long()
        yield {name: patches, "spatial_shapes": shapes, "pixel_attention_mask": seen}
    if "pixel_position_ids" in parameters:
        yield {name: patches, "pixel_position_ids": places}
    if "flattened_patches" in parameters:
        flattened = torch.cat(
            [places, patches[..., : _field(config, "patch_embed_hidden_size")]], -1
        )
        yield {"flattened_patches": flattened, "attention_mask": _padding(36)}


def _images(config, parameters):
    side = _field(config, "image_size", default=64)
    channels = _field(config, "num_channels", "in_channels", default=3)
    patch = _field(config, "patch_size", default=16)
    name = next((x for x in parameters if x in ("pixel_values", "pixel_values_videos")), None)
    yield from _patches(
        config, parameters, name or "hidden_states", torch.Size([channels, patch, patch])
    )
    for size in dict.fromkeys([side, 256]) if name and side <= 1024 else ():
        images = {name: torch.randn(BATCH if size <= 256 else 1, channels, size, size)}
        if "pixel_mask" in parameters:
            yield images | {
                "pixel_mask": _padding(size)[: len(images[name]), None].expand(-1, size, -1)
            }
        yield images
        frames = _field(config, "num_frames", "frames_per_clip", default=2)
        yield {name: torch.randn(1, min(frames, 16), channels, size, size)}


def _sounds(config, parameters):
    names = (
        "num_mel_bins",
        "feature_projection_input_dim",
        "input_feat_per_channel",
        "feature_size",
    )
    widths = dict.fromkeys([_field(config, *names, default=80), 128, 160, 320])
    lengths = 96, 200, 2 * _field(config, "max_source_positions", default=48)
    features = [shape for n in lengths for bins in widths for shape in ((n, bins), (bins, n))]
    samples = [(6400,), (1, 6400), (_field(config, "max_length", default=96), next(iter(widths)))]
    for name, shapes in {"input_values": samples, "input_features": features}.items():
        for shape in shapes if name in parameters else ():
            sound = {name: torch.randn(BATCH, *shape)}
            for mask, length in itertools.product([x for x in MASKS if x in parameters], shape):
                yield sound | {mask: _padding(length)}
            yield sound


def candidates(model):
    """To be tried in turn. The masks among them are padded on the right."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    torch.manual_seed(0)
    texts = list(_texts(config, parameters))
    others = [*_images(config, parameters), *_sounds(config, parameters)]
    together = [other | text for text in texts for other in others]
    # A generator's images need placeholders in its text, so its towers are run by themselves.
    ordered = [*texts, *together, *others] if model.can_generate() else [*together, *texts, *others]
    for inputs in ordered:
        if "decoder_input_ids" in parameters:
            rows = len(next(iter(inputs.values())))
            inputs = inputs | {"decoder_input_ids": torch.randint(5, 30, (rows, 12))}
        yield inputs
