// Operand lists for wgmma, whose N / 2 accumulators must each be spelled out in the asm statement.
#pragma once

// clang-format off
#define CUSPEAR_FOUR(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define CUSPEAR_EIGHT(kind, i) CUSPEAR_FOUR(kind, i), CUSPEAR_FOUR(kind, i + 4)

#define CUSPEAR_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define CUSPEAR_NAMES_32 CUSPEAR_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define CUSPEAR_NAMES_48 CUSPEAR_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define CUSPEAR_NAMES_64 CUSPEAR_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define CUSPEAR_NAMES_80 CUSPEAR_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define CUSPEAR_NAMES_96 CUSPEAR_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define CUSPEAR_NAMES_112 CUSPEAR_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define CUSPEAR_NAMES_128 CUSPEAR_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define CUSPEAR_NAMES_144 CUSPEAR_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define CUSPEAR_NAMES_160 CUSPEAR_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define CUSPEAR_NAMES_176 CUSPEAR_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define CUSPEAR_NAMES_192 CUSPEAR_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define CUSPEAR_NAMES_200 CUSPEAR_NAMES_192 ",%96,%97,%98,%99"
#define CUSPEAR_NAMES_208 CUSPEAR_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define CUSPEAR_NAMES_224 CUSPEAR_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define CUSPEAR_NAMES_240 CUSPEAR_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define CUSPEAR_NAMES_256 CUSPEAR_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define CUSPEAR_BIND_16(kind) CUSPEAR_EIGHT(kind, 0)
#define CUSPEAR_BIND_32(kind) CUSPEAR_BIND_16(kind), CUSPEAR_EIGHT(kind, 8)
#define CUSPEAR_BIND_48(kind) CUSPEAR_BIND_32(kind), CUSPEAR_EIGHT(kind, 16)
#define CUSPEAR_BIND_64(kind) CUSPEAR_BIND_48(kind), CUSPEAR_EIGHT(kind, 24)
#define CUSPEAR_BIND_80(kind) CUSPEAR_BIND_64(kind), CUSPEAR_EIGHT(kind, 32)
#define CUSPEAR_BIND_96(kind) CUSPEAR_BIND_80(kind), CUSPEAR_EIGHT(kind, 40)
#define CUSPEAR_BIND_112(kind) CUSPEAR_BIND_96(kind), CUSPEAR_EIGHT(kind, 48)
#define CUSPEAR_BIND_128(kind) CUSPEAR_BIND_112(kind), CUSPEAR_EIGHT(kind, 56)
#define CUSPEAR_BIND_144(kind) CUSPEAR_BIND_128(kind), CUSPEAR_EIGHT(kind, 64)
#define CUSPEAR_BIND_160(kind) CUSPEAR_BIND_144(kind), CUSPEAR_EIGHT(kind, 72)
#define CUSPEAR_BIND_176(kind) CUSPEAR_BIND_160(kind), CUSPEAR_EIGHT(kind, 80)
#define CUSPEAR_BIND_192(kind) CUSPEAR_BIND_176(kind), CUSPEAR_EIGHT(kind, 88)
#define CUSPEAR_BIND_200(kind) CUSPEAR_BIND_192(kind), CUSPEAR_FOUR(kind, 96)
#define CUSPEAR_BIND_208(kind) CUSPEAR_BIND_192(kind), CUSPEAR_EIGHT(kind, 96)
#define CUSPEAR_BIND_224(kind) CUSPEAR_BIND_208(kind), CUSPEAR_EIGHT(kind, 104)
#define CUSPEAR_BIND_240(kind) CUSPEAR_BIND_224(kind), CUSPEAR_EIGHT(kind, 112)
#define CUSPEAR_BIND_256(kind) CUSPEAR_BIND_240(kind), CUSPEAR_EIGHT(kind, 120)

// X(N, then the numbers of the seven operands that follow the accumulators), for each N on offer.
#define CUSPEAR_FOR_EACH_WGMMA_WIDTH(X) \
    X(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14") \
    X(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22") \
    X(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30") \
    X(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38") \
    X(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46") \
    X(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54") \
    X(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62") \
    X(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70") \
    X(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78") \
    X(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86") \
    X(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94") \
    X(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102") \
    X(200, "%100", "%101", "%102", "%103", "%104", "%105", "%106") \
    X(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110") \
    X(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118") \
    X(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126") \
    X(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// clang-format on
