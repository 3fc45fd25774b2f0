mod file;
mod follower;
