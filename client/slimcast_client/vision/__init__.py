"""From an image to a model's input, and from its outputs to boxes and masks."""

from slimcast_client.vision.boxes import (
    MOST_BOXES,
    THRESHOLD,
    Boxes,
    areas,
    intersections,
    overlaps,
)
from slimcast_client.vision.candidates import Candidates, grid_cells
from slimcast_client.vision.detections import Detection
from slimcast_client.vision.images import SUFFIXES, ImageError, read_image
from slimcast_client.vision.inputs import SECOND_INPUTS, feed_of, image_port, second_inputs
from slimcast_client.vision.instances import InstanceMask, instance_masks
from slimcast_client.vision.masks import NO_CLASS, Mask, mask_in_image, masks_of, planes_of
from slimcast_client.vision.matching import UNMATCHED, assign, same_class_overlaps
from slimcast_client.vision.preprocessing import Placement, preprocess
from slimcast_client.vision.retention import Retention, boxes_of, regions_of, renumbered
from slimcast_client.vision.rotated import quad_areas, quad_overlaps, quads_of, upright_around
from slimcast_client.vision.video import VIDEO_SUFFIXES, Video, VideoError, is_video

__all__ = [
    "MOST_BOXES",
    "NO_CLASS",
    "SECOND_INPUTS",
    "SUFFIXES",
    "THRESHOLD",
    "UNMATCHED",
    "VIDEO_SUFFIXES",
    "Boxes",
    "Candidates",
    "Detection",
    "ImageError",
    "InstanceMask",
    "Mask",
    "Placement",
    "Retention",
    "Video",
    "VideoError",
    "areas",
    "assign",
    "boxes_of",
    "feed_of",
    "grid_cells",
    "image_port",
    "instance_masks",
    "intersections",
    "is_video",
    "mask_in_image",
    "masks_of",
    "overlaps",
    "planes_of",
    "preprocess",
    "quad_areas",
    "quad_overlaps",
    "quads_of",
    "read_image",
    "regions_of",
    "renumbered",
    "same_class_overlaps",
    "second_inputs",
    "upright_around",
]
