mod probation;
mod properties;
mod rules;
mod world;
