"""The files that carry a model: packages, bundles and patches, and the rebuild from them."""
