"""Utilities that are independent of saliency: files, output manifests, tables, devices, threads and validation."""
