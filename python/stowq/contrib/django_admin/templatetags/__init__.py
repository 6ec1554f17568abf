"""The filters of the pages."""
