mod probation;
mod properties;
mod rules;
mod shadow;
mod world;
