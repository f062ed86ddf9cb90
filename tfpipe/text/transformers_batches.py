"""A batch of texts as the keywords of a Hugging Face model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from tfpipe.errors import UsageError
from tfpipe.feed.tensors import as_tensor
from tfpipe.text.labels import IGNORED
from tfpipe.text.transformers_models import Abilities, Keywords, abilities_of, main_output

Fields = dict[str, torch.Tensor]

_OF_TOKENS = ("token_ids", "padding_mask", "segment_ids")
_OF_LABELS = ("label", "sample_weight")
_OF_PACKING = ("positions", "sequence_ids", "slot_ids", "slot_starts")


def keywords_for(batch: Mapping[str, Any], model: Any) -> Keywords:
    abilities = abilities_of(model)
    fields = _fields(batch, abilities.model.device)
    _check_task(batch, fields, abilities)
    labels_tokens = "label" in fields and not _labels_texts(fields, abilities)
    if "positions" in fields and abilities.gives_one_output_a_text:
        fields = _unpacked(fields)
    elif "positions" not in fields and ("label" in fields or not abilities.is_causal):
        fields = _padded_on_the_right(fields, labels_tokens and not abilities.has_decoder)

    if "label" not in fields:
        return _inputs(fields, abilities)
    if not labels_tokens:
        fields, labels = _text_labels(fields, abilities)
        return _inputs(fields, abilities) | {"labels": labels}
    labels = fields["label"].masked_fill(fields["sample_weight"] == 0, IGNORED)
    if abilities.is_causal:
        return _inputs(fields, abilities) | _next_token_labels(labels, abilities)
    return _inputs(fields, abilities) | {"labels": labels}


def outputs_for(batch: Mapping[str, Any], model: Any) -> torch.Tensor:
    """The logits for each of the batch's rows, slots or tokens, as `predict` takes them."""
    abilities = abilities_of(model)
    if not abilities.has_decoder:
        batch = {name: batch[name] for name in batch.keys() - {*_OF_LABELS}}
    if "positions" not in batch and not abilities.has_decoder:
        batch = _padded_on_the_right(_fields(batch, abilities.model.device), labels_too=False)
    keywords = keywords_for(batch, model)
    outputs = main_output(abilities.model(**keywords))
    if "slot_ids" not in batch or outputs.ndim > 2:
        return outputs
    used = torch.as_tensor(batch["slot_ids"] >= 0, device=outputs.device)
    slots = outputs.new_zeros((*used.shape, outputs.shape[1]))
    slots[used] = outputs[: used.sum()]
    return slots


def _fields(batch: Mapping[str, Any], device: torch.device) -> Fields:
    if not isinstance(batch, Mapping) or not {"token_ids", "padding_mask"} <= batch.keys():
        raise UsageError(
            "for_transformers takes a batch of from_text, from_sequences or from_tokens, as a dict "
            "with token_ids and padding_mask. Leave supervised() out."
        )
    fields = {}
    for name in batch.keys() & {*_OF_TOKENS, *_OF_LABELS, *_OF_PACKING, "valid"}:
        value = batch[name]
        tensor = value if torch.is_tensor(value) else as_tensor(np.asarray(value))
        fields[name] = tensor.to(device, non_blocking=tensor.is_cpu)
    fields.setdefault("valid", torch.ones_like(fields["padding_mask"][:, 0]))
    return fields


def _check_task(batch: Mapping[str, Any], fields: Fields, abilities: Abilities) -> None:
    has_targets = "decoder_token_ids" in batch
    if has_targets and not abilities.has_decoder:
        raise UsageError(
            f"The batch has targets, and {abilities.name} has no encoder and decoder to make them. "
            "For a language model, use answer= in place of target=."
        )
    if abilities.has_decoder and "label" in fields and not has_targets:
        raise UsageError(
            f"{abilities.name} has an encoder and a decoder. Build the pipeline with target=."
        )
    weight = fields.get("sample_weight")
    if weight is not None and ((weight != 0) & (weight != 1)).any():
        raise UsageError(
            "A Hugging Face model's loss takes no weights but 0 and 1. Leave `label` and "
            "`sample_weight` out of the batch, and compute the loss from the logits."
        )
    if "label" not in fields or has_targets:
        return
    of_next_tokens = _are_next_tokens(fields)
    if abilities.is_causal and of_next_tokens is False:
        raise UsageError(
            f"{abilities.name} predicts the next token, and the batch has other labels. Build the "
            "pipeline with next_token=True, answer= or messages=."
        )
    if not abilities.is_causal and of_next_tokens and _labels_tokens_by_id(abilities):
        raise UsageError(
            f"The labels are the next tokens, which {abilities.name} would see. Use a causal "
            "model, or mask the tokens."
        )


def _labels_tokens_by_id(abilities: Abilities) -> bool:
    return abilities.model.get_output_embeddings() is not None


def _are_next_tokens(fields: Fields) -> bool | None:
    """None if too few labels are real to tell."""
    ids = fields["token_ids"]
    label = fields["label"]
    if label.shape != ids.shape or "sample_weight" not in fields:
        return False
    real = (fields["sample_weight"][:, :-1] != 0) & fields["padding_mask"][:, 1:]
    if (real & (label[:, :-1] != ids[:, 1:])).any():
        return False
    return True if (real & (label[:, :-1] != ids[:, :-1])).sum() > 8 else None


def _labels_texts(fields: Fields, abilities: Abilities) -> bool:
    """Whether the labels are for whole texts. Raises `UsageError` unless the model's are too."""
    if abilities.has_decoder or abilities.is_causal:
        return False
    weight = fields.get("sample_weight", fields["valid"])
    of_tokens = weight.shape == fields["token_ids"].shape
    if of_tokens and "slot_ids" in fields and fields["slot_ids"].shape == weight.shape:
        of_tokens = not abilities.gives_one_output_a_text  # as many slots as tokens
    if of_tokens == abilities.gives_one_output_a_text:
        has, wants = ("token", "text") if of_tokens else ("text", "token")
        raise UsageError(
            f"The batch has a label for each {has}, and {abilities.name} takes one for each "
            f"{wants}. Use a model with another head, or other labels."
        )
    return not of_tokens


def _unpacked(fields: Fields) -> Fields:
    """A padded row for each text, since the model's head makes one output from a whole row."""
    used = fields["slot_ids"] >= 0
    used[0, 0] |= ~used.any()  # the model needs a row, also if that is filler
    row = used.nonzero()[:, :1]
    lengths = (fields["sequence_ids"][row[:, 0]] == fields["slot_ids"][used][:, None]).sum(1)
    place = torch.arange(max(int(lengths.max()), 1), device=row.device)
    mask = place < lengths[:, None]
    column = (fields["slot_starts"][used][:, None] + place) * mask
    unpacked = {name: fields[name][row, column] for name in fields.keys() & _OF_TOKENS}
    unpacked |= {name: fields[name][used] for name in fields.keys() & {*_OF_LABELS}}
    return unpacked | {"padding_mask": mask, "valid": fields["slot_ids"][used] >= 0}


def _padded_on_the_right(fields: Fields, labels_too: bool) -> Fields:
    """Most models count positions, and look for `[CLS]`, from a row's start."""
    order = (~fields["padding_mask"]).to(torch.uint8).argsort(dim=1, stable=True)
    names = fields.keys() & {*_OF_TOKENS, *(_OF_LABELS if labels_too else ())}
    return fields | {name: fields[name].gather(1, order) for name in names}


def _inputs(fields: Fields, abilities: Abilities) -> Keywords:
    config = abilities.config
    mask = fields["padding_mask"]
    ids = fields["token_ids"].long()
    if getattr(config, "pad_token_id", None) in range(config.vocab_size):
        ids = ids.masked_fill(~mask, config.pad_token_id)  # some models find the padding by its id
    keywords = {"input_ids": ids, "attention_mask": mask.long()}
    if "segment_ids" in fields and getattr(config, "type_vocab_size", 0) > 1:
        keywords["token_type_ids"] = fields["segment_ids"].long()
    positions = fields.get("positions", (mask.cumsum(1) - 1) * mask).long()
    _check_length(positions, abilities)
    if "positions" in fields:
        return keywords | abilities.packed(positions)
    is_padded_on_the_left = abilities.is_causal and (mask[:, 1:] > mask[:, :-1]).any()
    if is_padded_on_the_left and abilities.takes("position_ids"):  # prompts, for `generate`
        keywords["position_ids"] = positions
    return keywords


def _check_length(positions: torch.Tensor, abilities: Abilities) -> None:
    """A model with a table of positions would fail on an index, which on a GPU names nothing."""
    most = getattr(abilities.config, "max_position_embeddings", None)
    if not most or getattr(abilities.config, "rope_parameters", None):
        return
    if 0 < most < positions.shape[1] and most <= positions.max():
        raise UsageError(
            f"A text has {int(positions.max()) + 1:,} tokens, and {abilities.name} takes at most "
            f"{most:,}. Build the pipeline with max_length."
        )


def _text_labels(fields: Fields, abilities: Abilities) -> tuple[Fields, torch.Tensor]:
    """The rows to pass, and their labels."""
    label = fields["label"]
    real = fields["valid"]
    if "sample_weight" in fields:
        real = real & (fields["sample_weight"] != 0)
    config = abilities.model.config
    is_regression = config.num_labels == 1 or config.problem_type == "regression"
    if not (label.is_floating_point() or is_regression):
        return fields, label.masked_fill(~real, IGNORED)
    # The losses for numbers and flags have no label to ignore.
    kept = real if real.any() else ~real
    return {name: field[kept] for name, field in fields.items()}, label[kept].float()


def _next_token_labels(labels: torch.Tensor, abilities: Abilities) -> Keywords:
    """Ours are shifted already, and most models shift theirs."""
    if not abilities.shifts_labels:
        return {"labels": labels}
    keywords = {"labels": pad(labels[:, :-1], (1, 0), value=IGNORED)}
    # In a window or a piece of a text, the last label is a token that the row doesn't hold.
    if (labels[:, -1] == IGNORED).all():
        return keywords
    if not abilities.takes_shifted_labels:
        raise UsageError(
            f"{abilities.name} can't score the label of a row's last token, which windows and "
            "split texts have. Leave `label` out, and compute the loss from the logits."
        )
    return keywords | {"shift_labels": labels}
