"""Tells what a path holds, and gives the catalogue of its images."""

import os
import re
from dataclasses import replace
from typing import Any

from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError
from tfpipe.images import loose_files, shards, tars
from tfpipe.images.catalogue import Catalogue, Texts, Wanted
from tfpipe.images.listing import is_image, listing_of
from tfpipe.images.shards import TFDS_FEATURES
from tfpipe.records.files import list_shards, patterns_of
from tfpipe.storage import PathLike, files, folders
from tfpipe.storage.split_names import SPLITS, splits_in, words_of

_TABLE = re.compile(r"\.(csv|tsv|txt)(\.gz|\.zip|\.zst)?$", re.IGNORECASE)
_SHARD = re.compile(r"\.tfrec|\d-of-\d|\.(tar|tgz|tar\.gz)$", re.IGNORECASE)


def is_table(name: str) -> bool:
    return bool(_TABLE.search(name))


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(name)) and not name.endswith((".idx", ".json"))


def find_images(path: Any, wanted: Wanted, world: World, cache_dir: PathLike | None) -> Catalogue:
    patterns = [os.path.expanduser(pattern) for pattern in patterns_of(path)]
    first = patterns[0]
    if len(patterns) == 1 and files.is_folder(first):
        return _in_folder(first.rstrip("/") or "/", wanted, world, cache_dir)
    if len(patterns) == 1 and is_table(first):
        return loose_files.in_table(first, wanted, cache_dir)
    wanted.refuse("a pattern or a list of files", "split")
    return _in_files(patterns, wanted, world, cache_dir)


def _in_files(
    patterns: list[str], wanted: Wanted, world: World, cache_dir: PathLike | None
) -> Catalogue:
    found = list_shards(patterns)
    if not is_image(found[0].name):
        read = tars.in_tars if tars.is_tar(found[0]) else shards.in_records
        return read(found, wanted, world, cache_dir)
    if files.is_remote(found[0].path):
        raise UsageError("In a bucket, images must be in tars or TFRecords.")
    (root,) = folders.common_folder(file.path for file in found)
    paths = Texts.of(os.path.relpath(file.path, root) for file in found)
    return loose_files.in_class_folders(root, paths, [], wanted)


def _in_folder(folder: str, wanted: Wanted, world: World, cache_dir: PathLike | None) -> Catalogue:
    if files.stat(os.path.join(folder, TFDS_FEATURES)):
        return shards.in_tfds(folder, wanted, world, cache_dir)
    if files.is_remote(folder):
        names = [file.name.removeprefix(f"{folder}/") for file in files.matching(f"{folder}/**/*")]
        return _in_tfds_or_shards(folder, names, wanted, world, cache_dir)
    if wanted.split and folders.is_folder(os.path.join(folder, wanted.split)):
        inner = os.path.join(folder, wanted.split)
        return _in_folder(inner, replace(wanted, split=None), world, cache_dir)

    listing = listing_of(folder, cache_dir)
    others = listing.others.tolist()
    if not len(listing.images):
        return _in_tfds_or_shards(folder, others, wanted, world, cache_dir)
    inner_folders = [name for name in listing.folders.tolist() if name and "/" not in name]
    if not inner_folders and any(map(is_shard, others)):
        raise UsageError(f"{folder} holds both images and shards. Give a pattern for one kind.")
    if wanted.split:
        raise UsageError(
            f"{folder} has no folder {wanted.split!r}. It has {', '.join(inner_folders[:9])}."
        )
    return loose_files.in_class_folders(folder, listing.images, inner_folders, wanted)


def _in_tfds_or_shards(
    folder: str, names: list[str], wanted: Wanted, world: World, cache_dir: PathLike | None
) -> Catalogue:
    versions = [os.path.dirname(name) for name in names if name.endswith(f"/{TFDS_FEATURES}")]
    if len(versions) > 1:
        raise UsageError(f"{folder} holds several TFDS folders. Give one of {', '.join(versions)}.")
    if versions:
        return shards.in_tfds(os.path.join(folder, versions[0]), wanted, world, cache_dir)
    return _in_shards(folder, names, wanted, world, cache_dir)


def _in_shards(
    folder: str, names: list[str], wanted: Wanted, world: World, cache_dir: PathLike | None
) -> Catalogue:
    names = list(filter(is_shard, names))
    if not names and files.is_remote(folder):
        raise DataError(f"{folder} holds no tars or TFRecords, which a bucket's images must be in.")
    if not names:
        raise DataError(f"{folder} holds no images, tars or TFRecords. Check the path.")
    splits = sorted(set().union(*map(splits_in, names)), key=SPLITS.index)
    if wanted.split:
        names = [name for name in names if wanted.split.lower() in words_of(name)]
    if not names or (len(splits) > 1 and not wanted.split):
        raise UsageError(
            f"Pass split= one of {', '.join(splits) or 'no splits'}, which {folder} has."
        )
    paths = [os.path.join(folder, name) for name in names]
    problems = files.missing_shards(paths, "*")
    if problems:
        raise DataError(problems[0])
    return _in_files(paths, wanted, world, cache_dir)
