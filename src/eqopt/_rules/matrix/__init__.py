"""Rules that treat each weight as a linear map."""
