// The wheel has no Gloo headers. This folder declares just what ProcessGroupGloo.hpp names;
// c10d.cpp asserts that the layouts still match the library's.
#pragma once
