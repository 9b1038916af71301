/* Runs the tests that its arguments name. It is an ordinary MPI program, and knows no Outrigger. */
#include "check.h"

int rank, size;
char trying[200];

#define TEST(name) \
    { #name, test_##name }
static const struct {
    const char *name;
    void (*run)(void);
} TESTS[] = {
    TEST(collectives), TEST(arithmetic), TEST(datatypes),    TEST(passing_on), TEST(completion),
    TEST(persistent),  TEST(progress),   TEST(background),   TEST(many),       TEST(unused),
    TEST(orders),      TEST(threads),    TEST(constructors), TEST(finalize),   TEST(errors),
    TEST(fatal),       TEST(abort),      TEST(huge),         TEST(refusals),
};

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "rank %d: %s:%d: %s is false (%s)\n", rank, file, line, condition, trying);
    exit(1);
}

int main(int argc, char **argv) {
    int provided;
    bool has_threads = argc > 1 && strcmp(argv[1], "threads") == 0;
    if (has_threads)
        MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    else
        MPI_Init(&argc, &argv);
    CHECK(!has_threads || provided == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (int argument = 1; argument < argc; argument++) {
        int index = 0;
        while (index < LENGTH(TESTS) && strcmp(TESTS[index].name, argv[argument]) != 0) index++;
        snprintf(trying, sizeof trying, "%s", argv[argument]);
        CHECK(index < LENGTH(TESTS));
        TESTS[index].run();
    }
    return MPI_Finalize();
}
