"""The SimPy run of a program: ranks, streams, rendezvous, links and the memory ledger."""
