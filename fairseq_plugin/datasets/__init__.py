"""fairseq datasets, collation, corpus sampling and augmentation."""
