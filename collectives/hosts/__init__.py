"""Groups that span hosts: shared memory within each host, and Gloo between one leader per host. This needs torch."""
