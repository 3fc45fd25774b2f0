mod file;
mod follower;
mod properties;
