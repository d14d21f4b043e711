"""Other people's engines and code, recorded as kvscope events. None imports the notebook stack."""
