"""Files into inputs and labels: the folder scanner, the presets, and samples kept on disk."""

from slimcast_server.samples.choosing import choose_samples
from slimcast_server.samples.feeds import (
    MAX_SAMPLES,
    Feeds,
    load_samples,
    preferring_objects,
    spool_samples,
)
from slimcast_server.samples.files import Origin, Sample, SampleFiles, find_samples
from slimcast_server.samples.folders import SPLIT_NAMES, list_files, plain
from slimcast_server.samples.footage import is_frame
from slimcast_server.samples.hold_out import (
    FEWEST_HELD_OUT,
    FEWEST_SCENES,
    HELD_OUT_SHARE,
    content_key,
    held_out_files,
    held_out_moments,
    held_out_scenes,
    in_test_folder,
    role_of,
    with_tested,
)
from slimcast_server.samples.label_places import label_files
from slimcast_server.samples.labels.box_labels import read_boxes
from slimcast_server.samples.labels.classes import class_indices, class_labels, read_class_names
from slimcast_server.samples.labels.regions import Region
from slimcast_server.samples.labels.true_boxes import (
    Pose,
    ShapeKind,
    Shapes,
    TrueBoxes,
    shape_kinds,
)
from slimcast_server.samples.labels.true_masks import Legend, find_masks, mask_legend, read_mask
from slimcast_server.samples.presets import (
    PRESETS,
    ImageOptions,
    checked_preprocessing,
    is_stated,
    require_image_port,
    settle_preprocessing,
    unstated_preprocessing,
)
from slimcast_server.samples.spool import Spool
from slimcast_server.samples.unreadable import ImageReader, read_sample
from slimcast_server.samples.views import Views

__all__ = [
    "FEWEST_HELD_OUT",
    "FEWEST_SCENES",
    "HELD_OUT_SHARE",
    "MAX_SAMPLES",
    "PRESETS",
    "SPLIT_NAMES",
    "Feeds",
    "ImageOptions",
    "ImageReader",
    "Legend",
    "Origin",
    "Pose",
    "Region",
    "Sample",
    "SampleFiles",
    "ShapeKind",
    "Shapes",
    "Spool",
    "TrueBoxes",
    "Views",
    "checked_preprocessing",
    "choose_samples",
    "class_indices",
    "class_labels",
    "content_key",
    "find_masks",
    "find_samples",
    "held_out_files",
    "held_out_moments",
    "held_out_scenes",
    "in_test_folder",
    "is_frame",
    "is_stated",
    "label_files",
    "list_files",
    "load_samples",
    "mask_legend",
    "plain",
    "preferring_objects",
    "read_boxes",
    "read_class_names",
    "read_mask",
    "read_sample",
    "require_image_port",
    "role_of",
    "settle_preprocessing",
    "shape_kinds",
    "spool_samples",
    "unstated_preprocessing",
    "with_tested",
]
