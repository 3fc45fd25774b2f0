//! Everything in Davit that talks to a Kubernetes cluster.
