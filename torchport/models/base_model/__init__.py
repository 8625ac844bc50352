"""`BaseModel`, the base class of hierarchical_loc and SuperPoint, with its datasets."""
