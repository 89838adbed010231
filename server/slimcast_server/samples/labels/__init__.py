"""The samples' true classes, boxes and masks, from the files of labelling tools."""
