"""The queues' side of the memo: their tree, what each uses, its share, and whose turn it is."""
