"""The protocols through which upper layers reach a back end, on this machine or beyond it."""
