// The list of schemes. Each NAME is a value of the setting `scheme`, and a top folder that defines `NAME_scheme`, a
// `SchemeType` (core/scheme/scheme_type.h). The build and the include check read the list too, so keep it on one line.
// Between schemes of equal cost, the planner takes the earlier.
#pragma once

#define POSEIDON_FOR_EACH_SCHEME(X) X(allreduce) X(ps) X(sfb)
