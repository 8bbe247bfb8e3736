"""Small plain-torch models that name their own sites, to check the tagger against."""
