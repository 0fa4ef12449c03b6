"""Tables that are not one array on one device: large, sparse or sharded."""
